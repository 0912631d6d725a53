{{- $version := include "stallscope.policyVersion" . | trim | splitList " " | last }}
{{- if and .Values.injection.enabled (include "stallscope.image" .) $version }}
{{- $env := dict "STALLSCOPE_AUTOSTART" "on" "STALLSCOPE_HOST" "::" "STALLSCOPE_DIR" "/run/stallscope" "STALLSCOPE_STATE_DIR" "/var/lib/stallscope" }}
{{- $claim := include "stallscope.claim" . }}
{{- if and .Values.bundleUrl (not $claim) }}{{ $_ := set $env "STALLSCOPE_BUNDLE_URL" .Values.bundleUrl }}{{ end }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchLabels: {stallscope/watch: "true"}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  matchConditions:
    - name: nothing-is-in-the-way
      expression: >-
        !object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith("stallscope-")) &&
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(container, container.name == "stallscope-probe") &&
        !object.spec.containers.exists(container, container.?volumeMounts.orValue([]).exists(mount, mount.mountPath in
          ["/opt/stallscope-probe", "/etc/ld.so.preload", "/run/stallscope", "/var/lib/stallscope", "/var/lib/stallscope-bundles"]))
  variables:
    # How much each container looks like vLLM's.
    - name: scores
      expression: >-
        object.spec.containers.map(container,
          (container.?resources.?limits.orValue({}).exists(name, name.endsWith("/gpu")) ? 8 : 0) +
          ((container.?command.orValue([]) + container.?args.orValue([])).exists(word, word.matches("(^|[ /])vllm( serve|$|[.]entry)")) ? 4 : 0) +
          (container.name.contains("vllm") ? 2 : 0) + (container.?image.orValue("").contains("vllm") ? 1 : 0))
    - name: index
      expression: >-
        "stallscope/container" in object.metadata.?annotations.orValue({})
          ? object.spec.containers.map(container, container.name).indexOf(object.metadata.annotations["stallscope/container"])
          : variables.scores.indexOf(variables.scores.max())
    - {name: vllm, expression: "object.spec.containers[variables.index]"}
    - {name: at, expression: '"/spec/containers/" + string(variables.index)'}
    - name: isBestEffort
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(container,
          [container.?resources.?requests.orValue({}), container.?resources.?limits.orValue({})].all(
            amounts, !("cpu" in amounts) && !("memory" in amounts)))
  mutations:
    # One patch, so that a pod gets all of it or none.
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          [
            has(object.spec.initContainers) ? "" : "/spec/initContainers",
            has(object.spec.volumes) ? "" : "/spec/volumes",
            has(object.spec.imagePullSecrets) ? "" : "/spec/imagePullSecrets",
            has(variables.vllm.env) ? "" : variables.at + "/env",
            has(variables.vllm.volumeMounts) ? "" : variables.at + "/volumeMounts"
          ].filter(path, path != "").map(path, JSONPatch{op: "add", path: path, value: []}) +

          [JSONPatch{op: "add", path: "/spec/initContainers/-", value: Object.spec.initContainers{
            name: "stallscope-probe",
            image: {{ include "stallscope.image" . | quote }},
            command: ["sh", "-c", "stallscope install-probe --with-sidecar /opt/stallscope-probe || true"],
            resources: Object.spec.initContainers.resources{
              requests: variables.isBestEffort ? {} : {"cpu": "500m", "memory": "256Mi"},
              limits: variables.isBestEffort ? {} : {"cpu": "500m", "memory": "256Mi"}},
            securityContext: Object.spec.initContainers.securityContext{
              {{- with .Values.runAsUser }}
              runAsUser: {{ int . }},
              {{- end }}
              // In a pod that runs as root, the kubelet would refuse to start a container that must not.
              runAsNonRoot: object.spec.?securityContext.?runAsUser.orValue(1) != 0,
              allowPrivilegeEscalation: false, readOnlyRootFilesystem: true,
              capabilities: Object.spec.initContainers.securityContext.capabilities{drop: ["ALL"]},
              seccompProfile: Object.spec.initContainers.securityContext.seccompProfile{type: "RuntimeDefault"}},
            volumeMounts: [Object.spec.initContainers.volumeMounts{name: "stallscope-probe", mountPath: "/opt/stallscope-probe"}]}}] +

          {{- with .Values.image.pullSecrets }}
          {{ toStrings . | toJson }}.filter(name, !object.spec.?imagePullSecrets.orValue([]).exists(secret, secret.?name.orValue("") == name))
            .map(name, JSONPatch{op: "add", path: "/spec/imagePullSecrets/-", value: Object.spec.imagePullSecrets{name: name}}) +
          {{- end }}

          [
            Object.spec.volumes{name: "stallscope-probe", emptyDir: Object.spec.volumes.emptyDir{}},
            Object.spec.volumes{name: "stallscope-journals", emptyDir: Object.spec.volumes.emptyDir{medium: "Memory", sizeLimit: "512Mi"}},
            Object.spec.volumes{name: "stallscope-incidents", emptyDir: Object.spec.volumes.emptyDir{}}
          ].map(volume, JSONPatch{op: "add", path: "/spec/volumes/-", value: volume}) +

          [
            Object.spec.containers.volumeMounts{name: "stallscope-probe", mountPath: "/opt/stallscope-probe", readOnly: true},
            Object.spec.containers.volumeMounts{name: "stallscope-probe", mountPath: "/etc/ld.so.preload", subPath: "ld.so.preload", readOnly: true},
            Object.spec.containers.volumeMounts{name: "stallscope-journals", mountPath: "/run/stallscope"},
            Object.spec.containers.volumeMounts{name: "stallscope-incidents", mountPath: "/var/lib/stallscope"}
          ].map(mount, JSONPatch{op: "add", path: variables.at + "/volumeMounts/-", value: mount}) +

          {{- if $claim }}
          // In any other namespace the claim may not exist, and the pod would wait for it.
          (request.namespace in {{ append .Values.namespaces .Release.Namespace | toStrings | toJson }} ? [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: Object.spec.volumes{name: "stallscope-bundles",
              persistentVolumeClaim: Object.spec.volumes.persistentVolumeClaim{claimName: {{ quote $claim }}}}},
            JSONPatch{op: "add", path: variables.at + "/volumeMounts/-", value: Object.spec.containers.volumeMounts{
              name: "stallscope-bundles", mountPath: "/var/lib/stallscope-bundles"}},
            JSONPatch{op: "add", path: variables.at + "/env/-", value: Object.spec.containers.env{
              name: "STALLSCOPE_DEFAULT_BUNDLE_URL", value: "file:///var/lib/stallscope-bundles"}}
          ] : []) +
          {{- end }}

          // STALLSCOPE_DEFAULT_X becomes STALLSCOPE_X unless the container has that, from any source: see docker/preload.c.
          [
            {{- range $name, $value := merge (deepCopy .Values.env) $env }}
            Object.spec.containers.env{name: {{ regexReplaceAll "^STALLSCOPE_" $name "STALLSCOPE_DEFAULT_" | quote }}, value: {{ toString $value | toJson }}},
            {{- end }}
            Object.spec.containers.env{name: "STALLSCOPE_DEFAULT_NODE", valueFrom: Object.spec.containers.env.valueFrom{
              fieldRef: Object.spec.containers.env.valueFrom.fieldRef{fieldPath: "spec.nodeName"}}},
            Object.spec.containers.env{name: "STALLSCOPE_DEFAULT_TOKEN", valueFrom: Object.spec.containers.env.valueFrom{
              secretKeyRef: Object.spec.containers.env.valueFrom.secretKeyRef{name: {{ include "stallscope.secret" . | quote }}, key: "token", optional: true}}}
          ].filter(ours, !variables.vllm.?env.orValue([]).exists(own, own.name == ours.name))
            .map(ours, JSONPatch{op: "add", path: variables.at + "/env/-", value: ours})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}}
spec: {policyName: {{ .Release.Name }}}
{{- end }}
