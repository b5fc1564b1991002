{{- /* Fills in, once, the secrets that `helm template` could only draw anew each time. See files/generate_secrets.py. */}}
{{- $secrets := list }}
{{- if include "ekiden.jobKeys" . | fromJsonArray }}{{ $secrets = list "generated" }}{{ end }}
{{- $certificates := dict }}
{{- range $kind, $own := .Values.tls }}
  {{- if and $own.enabled (not $own.secret) (include "ekiden.generatesByJob" $) }}
    {{- $secrets = append $secrets (print $kind "-tls") }}
    {{- $_ := set $certificates (include "ekiden.tlsSecret" (list $ $kind)) (include "ekiden.certificateNames" (list $ $kind) | fromJsonArray) }}
  {{- end }}
{{- end }}
{{- if $secrets }}
{{- $name := include "ekiden.name" . }}
{{- range $secrets }}
---
# It has no data here, so that applying it again leaves what the Job has written.
apiVersion: v1
kind: Secret
metadata: {{- include "ekiden.metadata" (list $ .) | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "ekiden.metadata" (list . "generator") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ekiden.metadata" (list . "generator") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, patch]
    resourceNames:
      {{- range $secrets }}
      - {{ $name }}-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "ekiden.metadata" (list . "generator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-generator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-generator, namespace: {{ quote .Release.Namespace }}}
---
{{- $env := dict "ACCOUNT" "/var/run/secrets/kubernetes.io/serviceaccount" "CERTIFICATES" (toJson $certificates) }}
{{- if has "generated" $secrets }}{{ $env = merge $env (dict "PASSWORDS" (print $name "-generated") "REDIS" (print $name "-redis:6379")) }}{{ end }}
{{- $pod := include "ekiden.generatorPod" (list . $env) }}
apiVersion: batch/v1
kind: Job
# A Job's pod cannot be changed, so another pod is another Job.
metadata: {{- include "ekiden.metadata" (list . "generator" (printf "%s-generator-%s" (include "ekiden.shortName" .) (sha256sum $pod | trunc 8))) | nindent 2 }}
spec:
  template: {{- $pod | nindent 4 }}
{{- end }}

{{- define "ekiden.generatorPod" -}}
{{- $ := first . }}
{{- $placement := pick $.Values.router "nodeSelector" "tolerations" -}}
metadata: {{- include "ekiden.podMetadata" (list $ "generator" dict dict) | nindent 2 }}
spec:
  {{- include "ekiden.podSpec" (list $ $placement) | nindent 2 }}
  serviceAccountName: {{ include "ekiden.name" $ }}-generator
  restartPolicy: OnFailure
  containers:
    - name: generator
      image: {{ include "ekiden.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      command:
        - python
        - -c
        - | {{- $.Files.Get "files/generate_secrets.py" | trim | nindent 10 }}
      env: {{- include "ekiden.env" (last .) | trim | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      securityContext: {{- include "ekiden.containerSecurity" false | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {medium: Memory}
{{- end }}
