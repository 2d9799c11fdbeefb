{{/* Short enough that a pod's name and its revision label stay within 63 characters. */}}
{{- define "moed.name" -}}
{{- ternary .Release.Name (printf "%s-moed" .Release.Name) (contains "moed" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "moed.selector" -}}
app.kubernetes.io/name: moed
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "moed.metadata" -}}
name: {{ include "moed.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "moed.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/*
A list with each shard's number, values, metadata and selector. A lone shard has the release's own
name and selector.
*/}}
{{- define "moed.shards" -}}
{{- $shards := list }}
{{- range $number := until (int .Values.shards) }}
{{- $values := deepCopy $.Values }}
{{- range $key, $value := get $.Values.shardOverrides (toString $number) | default dict }}
{{- $_ := set $values $key $value }}
{{- end }}
{{- $metadata := include "moed.metadata" $ | fromYaml }}
{{- $selector := include "moed.selector" $ | fromYaml }}
{{- if gt (int $.Values.shards) 1 }}
{{- $_ := set $metadata "name" (printf "%s-s%d" ($metadata.name | trunc 47 | trimSuffix "-") $number) }}
{{- $_ := set $selector "app.kubernetes.io/component" (printf "shard-%d" $number) }}
{{- end }}
{{- $values = omit $values "model" "shardOverrides" }}
{{- $shards = append $shards (dict "number" (toString $number) "Values" $values "metadata" $metadata "selector" $selector) }}
{{- end }}
{{- toJson $shards }}
{{- end }}

{{/* The kubelet's own gRPC probe cannot speak TLS. The socket never has it. */}}
{{- define "moed.probe" -}}
exec:
  command: [moectl, health, "--server=unix:/run/moed/moed.sock", --timeout=3]
timeoutSeconds: 5
{{- end }}

{{/* Each is "true" or empty. */}}
{{- define "moed.makesCertificate" -}}
{{- if not (or .Values.insecure .Values.tls.secretName) }}true{{ end }}
{{- end }}

{{- define "moed.makesToken" -}}
{{- if not (or .Values.insecure .Values.tokens.secretName .Values.tls.clientCaSecretName) }}true{{ end }}
{{- end }}

{{/* The Secrets that are in use, by the folder under /etc/moed where each is mounted. */}}
{{- define "moed.secrets" -}}
{{- if include "moed.makesCertificate" . }}
tls: {{ include "moed.name" . }}-server
{{- end }}
{{- if include "moed.makesToken" . }}
tokens: {{ include "moed.name" . }}-client
{{- end }}
{{- with .Values.tls.secretName }}
tls: {{ quote . }}
{{- end }}
{{- with .Values.tls.clientCaSecretName }}
client-ca: {{ quote . }}
{{- end }}
{{- with .Values.tokens.secretName }}
tokens: {{ quote . }}
{{- end }}
{{- end }}
