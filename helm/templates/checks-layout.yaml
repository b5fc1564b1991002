{{- /* Refuses layouts that no node could run, and values that a layout would ignore. */}}
{{- $perNode := int .Values.gpusPerNode }}
{{- $colocated := (.Values.colocated).enabled }}
{{- $prefillTp := include "ekiden.tp" (list . "prefill") | int }}
{{- $decodeTp := include "ekiden.tp" (list . "decode") | int }}
{{- $slices := include "ekiden.tpSlices" . | int }}
{{- if or (mod $slices $prefillTp) (mod $slices $decodeTp) }}
  {{- fail (printf "prefill has tp %d and decode %d, which pair only if tpSlices is a multiple of both, and it is %d" $prefillTp $decodeTp $slices) }}
{{- end }}
{{- if or .Values.encoder.tp (.Values.colocated).tp }}
  {{- fail "only prefill and decode have a tp of their own" }}
{{- end }}
{{- range $component := include "ekiden.components" . | splitList " " | rest }}
  {{- $of := list $ $component }}
  {{- $own := get $.Values $component }}
  {{- $tp := include "ekiden.tp" $of | int }}
  {{- $nodes := include "ekiden.nodes" $of | int }}
  {{- if mod $tp $nodes }}
    {{- fail (printf "%s's tp is %d, which cannot be split evenly over %d nodes: set nodesPerWorker to a number that divides it" $component $tp $nodes) }}
  {{- end }}

  {{- $gpus := int $own.gpus }}
  {{- $useful := include "ekiden.gpus" $of | int }}
  {{- $mixed := and $.Values.prefill.replicas (ne $prefillTp $decodeTp) }}
  {{- if and $colocated $mixed }}
    {{- if or (lt 0 $gpus | and (lt $gpus $useful)) (gt $gpus (add $useful $.Values.encoder.replicas)) }}
      {{- fail (printf "colocated.gpus is %d, and workers of different tp cannot share GPUs: they need %d" $gpus $useful) }}
    {{- end }}
  {{- else if and $colocated (mod $gpus $decodeTp) }}
    {{- fail (printf "colocated.gpus is %d, and must be a multiple of tp, which is %d" $gpus $decodeTp) }}
  {{- else if and (not $colocated) (not (has $gpus (list 0 $useful))) }}
    {{- $pods := eq $nodes 1 | ternary "" (printf " on each of its %d nodes" $nodes) }}
    {{- fail (printf "%[1]s.gpus is %[2]d, but such a worker uses %[3]d%[4]s: set tp, or raise %[1]s.replicas" $component $gpus $useful $pods) }}
  {{- end }}
  {{- $asked := include "ekiden.resources" $of | fromYaml | dig "limits" "nvidia.com/gpu" 0 | int }}
  {{- if and $perNode (gt $asked $perNode) }}
    {{- $advice := $colocated | default false | ternary "lower tp or the roles' replicas" "raise nodesPerWorker" }}
    {{- if and $colocated (not $mixed) }}{{ $advice = print $advice ", or set colocated.gpus to have the workers share GPUs" }}{{ end }}
    {{- fail (printf "a %s pod would ask for %d GPUs, and gpusPerNode is %d: %s. If the nodes have more, say so in gpusPerNode" $component $asked $perNode $advice) }}
  {{- end }}

  {{- $kind := include "ekiden.workloadKind" $of }}
  {{- if and (eq $kind "StatefulSet") (or $own.autoscaling.enabled $own.strategy) }}
    {{- fail (printf "a %[1]s worker spans %[2]d nodes, so %[1]s.autoscaling and %[1]s.strategy need leaderWorkerSet.enabled" $component $nodes) }}
  {{- else if and (eq $kind "LeaderWorkerSet") (eq (($own.strategy).type | default "") "Recreate") }}
    {{- fail (printf "%s.strategy is Recreate, which a LeaderWorkerSet lacks: give rollingUpdate.maxUnavailable: 100%%" $component) }}
  {{- end }}
{{- end }}

{{- if $colocated }}
  {{- if gt (int .Values.nodesPerWorker) 1 }}
    {{- fail "colocated.enabled puts whole workers in one pod, so nodesPerWorker cannot be above 1" }}
  {{- end }}
  {{- range $role := list "prefill" "decode" "encoder" }}
    {{- $own := get $.Values $role }}
    {{- if gt (int $own.replicas) 64 }}
      {{- fail (printf "with colocated.enabled, %s.replicas counts the workers in each pod, and must be at most 64" $role) }}
    {{- end }}
    {{- range $key, $value := omit $own "replicas" "tp" }}
      {{- if or (eq $key "gpus") (eq $key "autoscaling" | ternary $own.autoscaling.enabled $value) }}
        {{- fail (printf "with colocated.enabled, %[1]s has no pods of its own: give colocated.%[2]s in place of %[1]s.%[2]s" $role $key) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
