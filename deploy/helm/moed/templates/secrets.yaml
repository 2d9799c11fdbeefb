{{- /* An upgrade keeps what the install made, so that clients keep working. */}}
{{- $name := include "moed.name" . }}
{{- $server := (lookup "v1" "Secret" .Release.Namespace (printf "%s-server" $name)).data | default dict }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (printf "%s-client" $name)).data | default dict }}
{{- $metadata := include "moed.metadata" . | fromYaml }}
{{- $client := dict }}
{{- if include "moed.makesToken" . }}
{{- $_ := set $client "tokens" (get $old "tokens" | default (randAlphaNum 43 | b64enc)) }}
{{- end }}
{{- if include "moed.makesCertificate" . }}
{{- if not (hasKey $server "ca.crt") }}
{{- $hosts := list "localhost" }}
{{- $namespace := printf ".%s" .Release.Namespace }}
{{- range $suffix := list "" $namespace (print $namespace ".svc") (print $namespace ".svc.cluster.local") }}
{{- $hosts = concat $hosts (list (print $name $suffix) (print "*." $name $suffix)) }}
{{- end }}
{{- $authority := genCA (printf "%s-ca" $name) 3650 }}
{{- $made := genSignedCert $name (list "127.0.0.1") $hosts 3650 $authority }}
{{- $server = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- end }}
{{- $_ := set $client "ca.crt" (get $server "ca.crt") }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- set $metadata "name" (printf "%s-server" $name) | toYaml | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $server | nindent 2 }}
{{- end }}
{{- with $client }}
---
# What clients mount. It does not have the servers' key.
apiVersion: v1
kind: Secret
metadata:
  {{- set $metadata "name" (printf "%s-client" $name) | toYaml | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
