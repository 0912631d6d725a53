# Replacements, and not a patch, since a patch would replace the lists of a kind whose schema Kustomize lacks.
- source: {name: stallscope-parts, fieldPath: "spec.initContainers.[name=stallscope-probe]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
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
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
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
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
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
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.volumes.[name=stallscope-incidents]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[name=stallscope-probe]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-probe]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-probe]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[name=stallscope-journals]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[name=stallscope-journals]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-journals]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-journals]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].volumeMounts.[name=stallscope-incidents]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].volumeMounts.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-incidents]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].volumeMounts.[name=stallscope-incidents]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_AUTOSTART]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_AUTOSTART]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_AUTOSTART]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_AUTOSTART]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_HOST]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_HOST]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_HOST]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_HOST]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_DIR]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_DIR]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_STATE_DIR]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_STATE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_STATE_DIR]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_STATE_DIR]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_TOKEN]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_TOKEN]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_TOKEN]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_TOKEN]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER]"]
      options: {create: true}
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_PLUGINS]"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=STALLSCOPE_PLUGINS]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_PLUGINS]"]
      options: {create: true}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=STALLSCOPE_PLUGINS]"]
      options: {create: true}
# In front of the pod's own PYTHONPATH.
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER].value"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=PYTHONPATH].value"]
      options: {create: true, delimiter: ":", index: -1}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=PYTHONPATH].value"]
      options: {create: true, delimiter: ":", index: -1}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=PYTHONPATH].value"]
      options: {create: true, delimiter: ":", index: -1}
# Where it had none, that left a colon, which would put the working folder on the path.
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_PROBE_FOLDER].value"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[value=^('|\")?/opt/stallscope-probe:?('|\")?$].value"]
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[value=^('|\")?/opt/stallscope-probe:?('|\")?$].value"]
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[value=^('|\")?/opt/stallscope-probe:?('|\")?$].value"]
# VLLM_PLUGINS, if it is set, leaves out whatever it does not name.
- source: {name: stallscope-parts, fieldPath: "spec.containers.[name=vllm].env.[name=STALLSCOPE_PLUGINS].value"}
  targets:
    - select: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.template.spec.containers.[name=vllm].env.[name=(VLLM|STALLSCOPE)_PLUGINS].value"]
      options: {delimiter: ",", index: -1}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
      fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.[name=vllm].env.[name=(VLLM|STALLSCOPE)_PLUGINS].value"]
      options: {delimiter: ",", index: -1}
    - select: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
      fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.[name=vllm].env.[name=(VLLM|STALLSCOPE)_PLUGINS].value"]
      options: {delimiter: ",", index: -1}
