"""Where the names of stallscope 0.1.0 have gone. `forwarding` keeps them working, with a DeprecationWarning."""

from typing import Final

_S, _P = "stallscope", "stallscope_probe"


def _each(names: str, old: str, new: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


# An old module, and the one that has its names unless NAMES says otherwise.
MODULES: Final = {
    f"{_S}.hindsight": f"{_S}.probeless",
    f"{_S}.hindsight.cast": f"{_S}.probeless.topology",
    f"{_S}.hindsight.conclusion": f"{_S}.probeless.conclusion",
    f"{_S}.hindsight.live": f"{_S}.probeless.live",
    f"{_S}.hindsight.places": f"{_S}.vllm.frames",
    f"{_S}.hindsight.reconstruction": f"{_S}.deprecated",
    f"{_S}.hindsight.telling": f"{_S}.probeless.messages",
    f"{_S}.incidents.ledger": f"{_S}.incidents.tracker",
    f"{_S}.known_bugs": f"{_S}.vllm.known_bugs",
    f"{_S}.known_bugs.signatures": f"{_S}.deprecated",
    f"{_S}.model.testimony": f"{_S}.probeless.observations",
    f"{_S}.rules.partings": f"{_S}.rules.divergence",
    f"{_S}.rules.reporting": f"{_S}.rules.causes",
    f"{_S}.rules.scene": f"{_S}.rules.context",
    f"{_S}.rules.wording": f"{_S}.rules.messages",
    **_each("collective_mismatch deadlock device_stalled engine_stalled", f"{_S}.rules", f"{_S}.rules.verdicts"),
    **_each("left_out rank_failed rank_stalled stalls", f"{_S}.rules", f"{_S}.rules.verdicts"),
    **_each("startup_stalled step_skew straggler", f"{_S}.rules", f"{_S}.rules.verdicts"),
    f"{_S}.sources.peers": f"{_S}.peers",
    f"{_S}.sources.peers.comparison": f"{_S}.peers.comparison",
    f"{_S}.sources.peers.link": f"{_S}.peers.client",
    f"{_S}.sources.peers.mesh": f"{_S}.peers.mesh",
    f"{_S}.sources.peers.roster": f"{_S}.peers.discovery",
    f"{_S}.sources.peers.wire": f"{_S}.peers.protocol_v1",
    f"{_S}.sources.process_trees": f"{_S}.probeless.process_trees",
    f"{_S}.sources.text": f"{_S}.probeless.text",
    f"{_S}.sources.text.configs": f"{_S}.vllm.config_fields",
    f"{_S}.sources.text.scheduler_dump": f"{_S}.vllm.scheduler_dump",
    **_each("endings files inputs json_dumps log stack_dumps wrappers", f"{_S}.sources.text", f"{_S}.probeless.text"),
    f"{_S}.watch.fresh": f"{_S}.watch.evidence_cache",
    f"{_S}.watch.inquiry": f"{_S}.watch.evidence_collector",
    f"{_S}.watch.peering": f"{_S}.peers.answers",
    f"{_S}.watch.readings": f"{_S}.watch.snapshot_reader",
    f"{_S}.watch.reports": f"{_S}.reports",
    f"{_S}.watch.unprobed": f"{_S}.probeless.report",
    **_each("call_sites device lanes recorder state", _P, f"{_P}.recording"),
    **_each("identity process releases roles scheduler_output", _P, f"{_P}.hooks.vllm"),
    f"{_P}.observer": f"{_P}.hooks.vllm.helper_thread",
    **_each("operation waiting", f"{_P}.hooks", f"{_P}.recording"),
    **_each("c10d graphs membership", f"{_P}.hooks", f"{_P}.hooks.torch"),
    **_each("communicators engine groups queues steps stops", f"{_P}.hooks", f"{_P}.hooks.vllm"),
}

NAMES: Final = {
    f"{_S}.hindsight.cast.Actor": f"{_S}.probeless.topology.ObservedProcess",
    f"{_S}.hindsight.cast.Cast": f"{_S}.probeless.topology.Topology",
    f"{_S}.hindsight.cast.cast_of": f"{_S}.probeless.topology.topology_of",
    f"{_S}.incidents.ledger.Ledger": f"{_S}.incidents.tracker.IncidentTracker",
    f"{_S}.incidents.ledger.log": f"{_S}.incidents.event_log.log",
    f"{_S}.model.finding.UNNUMBERED": f"{_S}.model.snapshot.UNNUMBERED",
    f"{_S}.model.testimony.Testimony": f"{_S}.probeless.observations.Observations",
    f"{_S}.rules.Scene": f"{_S}.rules.context.RuleContext",
    f"{_S}.rules.partings.Parting": f"{_S}.rules.divergence.Difference",
    f"{_S}.rules.partings.first": f"{_S}.rules.divergence.first_difference",
    f"{_S}.rules.scene.Scene": f"{_S}.rules.context.RuleContext",
    f"{_S}.rules.wording.ADVICE": f"{_S}.model.finding.ADVICE",
    f"{_S}.sources.peers.link.Link": f"{_S}.peers.client.PeerClient",
    f"{_S}.sources.peers.link.View": f"{_S}.peers.client.PeerView",
    f"{_S}.sources.peers.roster.Follower": f"{_S}.peers.discovery.PeerPoller",
    f"{_S}.sources.peers.roster.Roster": f"{_S}.peers.discovery.PeerDiscovery",
    **_each("Count Evidence EvidenceWanted", f"{_S}.sources.peers.wire", f"{_S}.peers.protocol"),
    **_each("MAX_OPERATIONS OperationsWanted", f"{_S}.sources.peers.wire", f"{_S}.peers.protocol"),
    **_each("as_remote in_brief moved_operations moved_steps", f"{_S}.sources.peers.wire", f"{_S}.peers.transit"),
    f"{_S}.watch.fresh.Fresh": f"{_S}.watch.evidence_cache.EvidenceCache",
    f"{_S}.watch.inquiry.Inquiry": f"{_S}.watch.evidence_collector.EvidenceCollector",
    f"{_S}.watch.peering.PeerDesk": f"{_S}.peers.answers.PeerAnswers",
    f"{_S}.watch.peering.remote_evidence": f"{_S}.peers.evidence.remote_evidence",
    f"{_S}.watch.readings.Readings": f"{_S}.watch.snapshot_reader.SnapshotReader",
    f"{_S}.watch.sidecar.log": f"{_S}.incidents.event_log.log",
    **_each("ATTACH_PAUSE_SECONDS Attacher look_at", f"{_S}.watch.unprobed", f"{_S}.probeless.sampling"),
    f"{_S}.cli.settings.Seconds": f"{_S}.settings.Seconds",
    **_each("Hang Host Port", f"{_S}.cli.main", f"{_S}.cli.options"),
    f"{_P}.hooks.membership.add_coordinator": f"{_P}.hooks.vllm.groups.add_coordinator",
    f"{_P}.releases.C10D_COLLECTIVES": f"{_P}.hooks.torch.c10d.C10D_COLLECTIVES",
    **_each("LOCKSTEP_GROUPS is_lockstep", f"{_P}.releases", f"{_P}.journal.layout"),
}

# Parameters and attributes: the old name, and the new.
_WORDS: Final = {
    "actor": "process",
    "actors": "processes",
    "cast": "topology",
    "followers": "pollers",
    "ledger": "tracker",
    "link": "client",
    "links": "clients",
    "parting": "difference",
    "partings": "differences",
    "readings": "reader",
    "roster": "discovery",
    "scene": "context",
    "testimony": "observations",
}


def _words(*old: str) -> dict[str, str]:
    return {word: _WORDS[word] for word in old}


# By old module: the parameters of its functions that have other names now.
PARAMETERS: Final = {
    f"{_S}.hindsight.cast": _words("testimony"),
    f"{_S}.hindsight.conclusion": _words("testimony"),
    f"{_S}.hindsight.telling": _words("actor", "actors", "cast", "testimony"),
    f"{_S}.watch.peering": _words("links"),
    **{old: _words("parting", "scene") for old in MODULES if old.startswith(f"{_S}.rules.")},
}

# By today's path: classes, and functions that have not moved, whose parameters or attributes have other names now.
IN_PLACE: Final = {
    f"{_S}.peers.answers.PeerAnswers": _words("readings"),
    f"{_S}.peers.comparison.RemoteRing": _words("link"),
    f"{_S}.peers.discovery.PeerDiscovery": _words("followers"),
    f"{_S}.peers.discovery.PeerPoller": _words("link"),
    f"{_S}.peers.mesh.Mesh": _words("links", "roster"),
    f"{_S}.probeless.conclusion.Conclusion": _words("actors"),
    f"{_S}.probeless.text.endings.EndingReader": _words("testimony"),
    f"{_S}.probeless.text.stack_dumps.StackReader": _words("testimony"),
    f"{_S}.probeless.topology.Topology": _words("actors"),
    f"{_S}.reports.Assessment": _words("scene"),
    f"{_S}.rules.context.RuleContext": _words("partings"),
    **{f"{_S}.rules.{name}": _words("scene") for name in ("findings_of", "phase_of", "status_of")},
    f"{_S}.watch.evidence_collector.EvidenceCollector": _words("links"),
    f"{_S}.watch.once.diagnose": _words("readings"),
    f"{_S}.watch.recovery.Terminator": _words("ledger"),
    f"{_S}.watch.sidecar.Sidecar": _words("ledger", "readings"),
    f"{_S}.watch.snapshot_reader.SnapshotReader": _words("roster"),
}
