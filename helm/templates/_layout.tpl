{{/*
How workers are laid out in pods. A role's pods have its name as their component, and its values under that name. So do
`colocated` pods, which hold every role. A worker's pods on further nodes have the component ROLE-follower.
*/}}

{{/* The roles that have workers, with spaces between. */}}
{{- define "ekiden.workerRoles" -}}
{{ if .Values.prefill.replicas }}prefill {{ end }}decode{{ if .Values.encoder.replicas }} encoder{{ end }}
{{- end }}

{{/* The components that run Ekiden, without followers. The router is first. */}}
{{- define "ekiden.components" -}}
router {{ if (.Values.colocated).enabled }}colocated{{ else }}{{ include "ekiden.workerRoles" . }}{{ end }}
{{- end }}

{{/* Takes (list $ component), and gives the TP size of its workers. Nothing else reads `tp`. */}}
{{- define "ekiden.tp" -}}
{{- $values := (first .).Values }}
{{- has (last .) (list "router" "encoder") | ternary 1 ((get $values (last .)).tp | default $values.tp | int) }}
{{- end }}

{{/* Gives --tp-slices: by default the greater of the roles' TP sizes, which lets them pair. */}}
{{- define "ekiden.tpSlices" -}}
{{ .Values.tpSlices | default (max (include "ekiden.tp" (list . "prefill")) (include "ekiden.tp" (list . "decode"))) | int }}
{{- end }}

{{/* Takes (list $ component), and gives the nodes that one of its workers spans. */}}
{{- define "ekiden.nodes" -}}
{{- $ := first . }}
{{- $perNode := eq $.Values.device "cuda" | ternary (int $.Values.gpusPerNode) 0 }}
{{- if not (has (last .) (list "prefill" "decode")) }}1
{{- else if $.Values.nodesPerWorker }}{{ int $.Values.nodesPerWorker }}
{{- else if $perNode }}{{ div (add (include "ekiden.tp" .) $perNode -1) $perNode }}
{{- else }}1
{{- end }}
{{- end }}

{{/* Takes (list $ component), and gives the GPUs that one of its pods has work for. */}}
{{- define "ekiden.gpus" -}}
{{- $ := first . }}
{{- $tp := include "ekiden.tp" . | int }}
{{- if eq (last .) "colocated" }}
  {{- /* The launcher deals out GPUs in runs of tp, so beside split workers an encoder shares one. */}}
  {{- $prefill := mul (include "ekiden.tp" (list $ "prefill")) $.Values.prefill.replicas }}
  {{- $engines := mul (include "ekiden.tp" (list $ "decode")) $.Values.decode.replicas | add $prefill }}
  {{- $unsplit := eq $engines (add $.Values.prefill.replicas $.Values.decode.replicas) }}
  {{- add $engines ($unsplit | ternary $.Values.encoder.replicas 0) }}
{{- else }}
  {{- div $tp (include "ekiden.nodes" .) }}
{{- end }}
{{- end }}

{{/*
Takes (list $ component), and gives a worker pod's ports as JSON. `grpc` has one for each of its workers. On a node's own
network each role has other ports, so that the roles can share a node.
*/}}
{{- define "ekiden.ports" -}}
{{- $ := first . }}
{{- $first := 9000 }}
{{- if ($.Values.hostNetwork).enabled }}
  {{- $first = add $.Values.hostNetwork.basePort (get (dict "colocated" 0 "prefill" 0 "decode" 1 "encoder" 2) (last .)) }}
{{- end }}
{{- $workers := eq (last .) "colocated" | ternary (add $.Values.prefill.replicas $.Values.decode.replicas $.Values.encoder.replicas) 1 }}
{{- dict "grpc" (untilStep (int $first) (add $first $workers | int) 1) "metrics" (add $first 400) "ranks" (add $first 500) | toJson }}
{{- end }}

{{/* Takes (list $ role), and gives the kind of object that makes its pods. */}}
{{- define "ekiden.workloadKind" -}}
{{- if eq (include "ekiden.nodes" .) "1" }}Deployment
{{- else if ((first .).Values.leaderWorkerSet).enabled }}LeaderWorkerSet
{{- else }}StatefulSet
{{- end }}
{{- end }}

{{/* Takes (list $ role). Its controller makes a Service of the same name, so that is not the name of the role's own. */}}
{{- define "ekiden.leaderWorkerSetName" -}}
{{ include "ekiden.shortName" (first .) }}-{{ last . }}-group
{{- end }}
