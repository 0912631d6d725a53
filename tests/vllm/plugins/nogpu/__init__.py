"""Stand-ins for the device and its kernels, under which official vLLM wheels run on a CPU.

The engine, the scheduler, the model runners, the drafters, the queues and the collectives stay vLLM's own.
"""
