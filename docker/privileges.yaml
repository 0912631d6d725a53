# Opt-ins: docker compose -f compose.yaml -f privileges.yaml up
# SYS_PTRACE adds native frames, and the stack of a rank that is stopped or holds the GIL. KILL lets STALLSCOPE_ON_HANG
# end a vLLM of any UID. Both need the sidecar to see vLLM's processes, and reach only root.
services:
  stallscope:
    pid: host
    user: "0"
    cap_add: [SYS_PTRACE, KILL]
