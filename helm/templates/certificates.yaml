{{- /* For each kind of TLS that has no Secret of the user's. Upgrades keep it. */}}
{{- range $kind, $own := .Values.tls }}
{{- if and $own.enabled (not $own.secret) (not (include "ekiden.generatesByJob" $)) }}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace (include "ekiden.tlsSecret" (list $ $kind))).data }}
{{- if not $data }}
  {{- $authority := genCA (print "Ekiden " $kind) 3650 }}
  {{- $signed := genSignedCert "Ekiden" (list "127.0.0.1" "::1") (include "ekiden.certificateNames" (list $ $kind) | fromJsonArray) 3650 $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "ekiden.metadata" (list $ (print $kind "-tls")) | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- end }}
