{{- /*
Workers that span nodes, with no controller but Kubernetes' own. Each host index has a set, and the pods with one ordinal
are one worker. A worker's pods become ready together, so the sets roll in step.
*/}}
{{- range $role := include "ekiden.components" . | splitList " " }}
{{- if eq (include "ekiden.workloadKind" (list $ $role)) "StatefulSet" }}
{{- $prefix := print (include "ekiden.shortName" $) "-" $role }}
{{- $nodes := include "ekiden.nodes" (list $ $role) | int }}
---
# Gives each leader the name by which its followers find it.
apiVersion: v1
kind: Service
metadata: {{- include "ekiden.metadata" (list $ (print $role "-hosts") (print $prefix "-hosts")) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "ekiden.selector" (list $ $role) | nindent 4 }}
  ports:
    - {name: ranks, port: {{ (include "ekiden.ports" (list $ $role) | fromJson).ranks }}, targetPort: ranks}
{{- range $index := until $nodes }}
{{- $component := print $role (eq $index 0 | ternary "" "-follower") }}
{{- $host := dict "labels" (dict "ekiden/host-index" (toString $index)) "env" (dict "EKIDEN_TP_HOSTS" $nodes "EKIDEN_TP_HOST_INDEX" $index) }}
{{- if $index }}
  {{- $_ := set $host.env "POD_NAME" (dict "fieldRef" (dict "fieldPath" "metadata.name")) }}
  {{- $_ := set $host "leader" (printf "%[1]s-host0-${POD_NAME##*-}.%[1]s-hosts.%[2]s" $prefix $.Release.Namespace) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "ekiden.metadata" (list $ $component (print $prefix "-host" $index)) | nindent 2 }}
spec:
  replicas: {{ int (get $.Values $role).replicas }}
  serviceName: {{ $prefix }}-hosts
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "ekiden.selector" (list $ $component) | nindent 6 }}
      ekiden/host-index: {{ quote $index }}
  template: {{- include "ekiden.servicePod" (list $ $role $host) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
