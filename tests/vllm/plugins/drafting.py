"""For `--worker-extension-cls drafting.Extension`: makes one rank of the V2 model runner skip a draft pass."""


class Extension:
    def skip_next_draft_pass(self, dp_rank):
        """The first pass of a step runs in `_prefill`, so the one that is skipped is the second."""
        speculator = self.model_runner.speculator
        if speculator.dp_rank == int(dp_rank):
            speculator._decode = lambda *args, **kwargs: delattr(speculator, "_decode")
