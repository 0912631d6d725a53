{{- $version := include "stallscope.policyVersion" . | trim | splitList " " | last }}
{{- if and .Values.injection.enabled $version }}
{{- $env := dict "STALLSCOPE_AUTOSTART" "on" "STALLSCOPE_HOST" "0.0.0.0" "STALLSCOPE_DIR" "/run/stallscope" "STALLSCOPE_STATE_DIR" "/var/lib/stallscope" }}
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
    - name: nothing-of-ours-is-there
      expression: >-
        !object.spec.?volumes.orValue([]).exists(each, each.name.startsWith("stallscope-")) &&
        !object.spec.?initContainers.orValue([]).exists(each, each.name == "stallscope-probe") &&
        !object.spec.containers.exists(each, each.name == "stallscope-probe" || each.?volumeMounts.orValue([]).exists(
          mount, mount.mountPath in ["/opt/stallscope-probe", "/run/stallscope", "/var/lib/stallscope"]))
  variables:
    # How much each container looks like vLLM's.
    - name: scores
      expression: >-
        object.spec.containers.map(each,
          (each.?resources.?limits.orValue({}).exists(name, name.endsWith("/gpu")) ? 8 : 0) +
          ((each.?command.orValue([]) + each.?args.orValue([])).exists(word, word.matches("(^|[ /])vllm( serve|$|[.]entry)")) ? 4 : 0) +
          (each.name.contains("vllm") ? 2 : 0) + (each.?image.orValue("").contains("vllm") ? 1 : 0))
    - name: index
      expression: >-
        "stallscope/container" in object.metadata.?annotations.orValue({})
          ? object.spec.containers.map(each, each.name).indexOf(object.metadata.annotations["stallscope/container"])
          : variables.scores.indexOf(variables.scores.max())
    - {name: vllm, expression: "object.spec.containers[variables.index]"}
    - {name: at, expression: '"/spec/containers/" + string(variables.index)'}
    - {name: names, expression: "variables.vllm.?env.orValue([]).map(each, each.name)"}
    - name: isBestEffort
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(each,
          [each.?resources.?requests.orValue({}), each.?resources.?limits.orValue({})].all(
            amounts, !("cpu" in amounts) && !("memory" in amounts)))
  mutations:
    # One patch, so that a pod gets all of it or none.
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          [
            has(object.spec.initContainers) ? "" : "/spec/initContainers",
            has(object.spec.volumes) ? "" : "/spec/volumes",
            has(variables.vllm.env) ? "" : variables.at + "/env",
            has(variables.vllm.volumeMounts) ? "" : variables.at + "/volumeMounts"
          ].filter(path, path != "").map(path, JSONPatch{op: "add", path: path, value: []}) +

          [JSONPatch{op: "add", path: "/spec/initContainers/-", value: Object.spec.initContainers{
            name: "stallscope-probe",
            image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }},
            command: ["sh", "-c", "stallscope install-probe --with-sidecar /opt/stallscope-probe || true"],
            resources: Object.spec.initContainers.resources{
              requests: variables.isBestEffort ? {} : {"cpu": "500m", "memory": "256Mi"},
              limits: variables.isBestEffort ? {} : {"cpu": "500m", "memory": "256Mi"}},
            securityContext: Object.spec.initContainers.securityContext{
              runAsUser: {{ int .Values.runAsUser }}, runAsNonRoot: true, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true,
              capabilities: Object.spec.initContainers.securityContext.capabilities{drop: ["ALL"]},
              seccompProfile: Object.spec.initContainers.securityContext.seccompProfile{type: "RuntimeDefault"}},
            volumeMounts: [Object.spec.initContainers.volumeMounts{name: "stallscope-probe", mountPath: "/opt/stallscope-probe"}]}}] +

          [
            Object.spec.volumes{name: "stallscope-probe", emptyDir: Object.spec.volumes.emptyDir{}},
            Object.spec.volumes{name: "stallscope-journals", emptyDir: Object.spec.volumes.emptyDir{medium: "Memory", sizeLimit: "512Mi"}},
            Object.spec.volumes{name: "stallscope-incidents", emptyDir: Object.spec.volumes.emptyDir{}}
          ].map(each, JSONPatch{op: "add", path: "/spec/volumes/-", value: each}) +

          [
            Object.spec.containers.volumeMounts{name: "stallscope-probe", mountPath: "/opt/stallscope-probe", readOnly: true},
            Object.spec.containers.volumeMounts{name: "stallscope-journals", mountPath: "/run/stallscope"},
            Object.spec.containers.volumeMounts{name: "stallscope-incidents", mountPath: "/var/lib/stallscope"}
          ].map(each, JSONPatch{op: "add", path: variables.at + "/volumeMounts/-", value: each}) +

          // A list that the pod gives as text is changed in place. One from a ConfigMap is named again, and refers to itself.
          [["PYTHONPATH", "/opt/stallscope-probe", ":"], ["VLLM_PLUGINS", "stallscope", ","]].filter(
            list, list[0] == "PYTHONPATH" || list[0] in variables.names
          ).map(list, list[0] in variables.names && !has(variables.vllm.env[variables.names.lastIndexOf(list[0])].valueFrom)
            ? JSONPatch{op: "add", path: variables.at + "/env/" + string(variables.names.lastIndexOf(list[0])) + "/value",
                value: [list[1], string(variables.vllm.env[variables.names.lastIndexOf(list[0])].?value.orValue(""))]
                  .filter(part, part != "").join(list[2])}
            : JSONPatch{op: "add", path: variables.at + "/env/-", value: Object.spec.containers.env{name: list[0],
                value: list[1] + (list[0] in variables.names || has(variables.vllm.envFrom) ? list[2] + "$(" + list[0] + ")" : "")}}) +

          [
            {{- range $name, $value := merge (deepCopy .Values.env) $env }}
            Object.spec.containers.env{name: {{ quote $name }}, value: {{ toString $value | toJson }}},
            {{- end }}
            Object.spec.containers.env{name: "STALLSCOPE_TOKEN", valueFrom: Object.spec.containers.env.valueFrom{
              secretKeyRef: Object.spec.containers.env.valueFrom.secretKeyRef{name: "stallscope", key: "token", optional: true}}}
          ].filter(each, !(each.name in variables.names)).map(each, JSONPatch{op: "add", path: variables.at + "/env/-", value: each})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}}
spec: {policyName: {{ .Release.Name }}}
{{- end }}
