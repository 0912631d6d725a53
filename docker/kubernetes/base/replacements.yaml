# Each entry copies one part of parts.yaml into the three kinds of pod template. These are replacements, and not a patch,
# since a patch would replace the lists of a kind whose schema Kustomize lacks. A selector must hold no regular
# expression: the Kustomize inside kubectl would match nothing with it, and say nothing.
- source: {name: stallscope-parts, fieldPath: "spec.initContainers.[name=stallscope-probe]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.initContainers.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.initContainers.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.initContainers.[name=stallscope-probe]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.volumes.[name=stallscope-probe]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.volumes.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.volumes.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.volumes.[name=stallscope-probe]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.volumes.[name=stallscope-journals]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.volumes.[name=stallscope-journals]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.volumes.[name=stallscope-journals]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.volumes.[name=stallscope-journals]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.volumes.[name=stallscope-incidents]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[mountPath=/opt/stallscope-probe]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[mountPath=/opt/stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/opt/stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/opt/stallscope-probe]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[mountPath=/etc/ld.so.preload]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[mountPath=/etc/ld.so.preload]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/etc/ld.so.preload]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/etc/ld.so.preload]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[mountPath=/run/stallscope]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[mountPath=/run/stallscope]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/run/stallscope]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/run/stallscope]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[mountPath=/var/lib/stallscope]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[mountPath=/var/lib/stallscope]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/var/lib/stallscope]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[mountPath=/var/lib/stallscope]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_AUTOSTART]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_AUTOSTART]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_AUTOSTART]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_AUTOSTART]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_HOST]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_HOST]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_HOST]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_HOST]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_DIR]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_DIR]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_STATE_DIR]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_STATE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_STATE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_STATE_DIR]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_NODE]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_NODE]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_NODE]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_NODE]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_TOKEN]"}
  targets:
    - select: {group: apps, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_TOKEN]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_TOKEN]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DEFAULT_TOKEN]"]
      options: {create: true}
