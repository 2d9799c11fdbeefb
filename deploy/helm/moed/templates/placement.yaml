{{- with .Values.model.placement }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "moed.metadata" $ | nindent 2 }}
binaryData:
  placement.json: {{ b64enc . }}
{{- end }}
