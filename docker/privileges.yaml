# Optional privileges for the sidecar: docker compose -f compose.yaml -f privileges.yaml up
services:
  # SYS_PTRACE lets py-spy read a rank that is frozen or holds the GIL. KILL lets the sidecar kill a hung vLLM of any
  # UID. Both work only for root, and only on processes that the sidecar can see.
  stallscope:
    pid: host
    user: "0"
    cap_add: [SYS_PTRACE, KILL]

  # py-spy reads native frames only within one PID namespace. Using the host's keeps the two containers independent,
  # but lets vLLM see the host's processes. If you delete these two lines, you lose only the native frames.
  vllm:
    pid: host
