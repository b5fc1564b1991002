{{/* What all pods have in common. */}}

{{- define "ekiden.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes (list $ component ownValues secretKeys). */}}
{{- define "ekiden.podMetadata" -}}
{{- $ := first . }}
{{- $own := index . 2 }}
{{- $labels := include "ekiden.selector" (slice . 0 2) | fromYaml }}
{{- range list $.Values.commonLabels $own.podLabels }}
  {{- range $key, $text := . }}{{ $_ := set $labels $key $text }}{{ end }}
{{- end }}
{{- $annotations := deepCopy ($own.podAnnotations | default dict) }}
{{- with include "ekiden.secretChecksum" (list $ (last .)) }}{{ $_ := set $annotations "checksum/secrets" . }}{{ end -}}
labels: {{ toJson $labels }}
annotations: {{ toJson $annotations }}
{{- end }}

{{/* Takes (list $ ownValues), and gives what the specs of all pods have. */}}
{{- define "ekiden.podSpec" -}}
{{- $ := first . -}}
# For a Service named ekiden, a link would set EKIDEN_PORT to a URL.
enableServiceLinks: false
securityContext: {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with (last .).priorityClassName | default $.Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with pick (last .) "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "ekiden.serviceAccountName" -}}
{{- with .Values.serviceAccount }}
  {{- .name | default (.create | default false | ternary (print (include "ekiden.name" $) "-pods") "") }}
{{- end }}
{{- end }}

{{/* The account of every pod that does not call the API server. */}}
{{- define "ekiden.podAccount" -}}
automountServiceAccountToken: false
{{- with include "ekiden.serviceAccountName" . }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes whether the container uses RDMA. */}}
{{- define "ekiden.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  {{- if . }}
  add: [IPC_LOCK]
  {{- end }}
{{- end }}

{{/* Takes a map, and gives env entries. A map in it is a valueFrom. */}}
{{- define "ekiden.env" -}}
{{- range $name, $value := . }}
{{- if kindIs "map" $value }}
- name: {{ quote $name }}
  valueFrom: {{- toYaml $value | nindent 4 }}
{{- else if not (kindIs "invalid" $value) }}
- name: {{ quote $name }}
  {{- /* toJson keeps 1000000 from becoming 1e+06, and $$ keeps the kubelet from expanding $(NAME). */}}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end }}
