{{- $secrets := include "moed.secrets" . | fromYaml }}
{{- if and .Values.tls.clientCaSecretName (not $secrets.tls) }}
{{- fail "with insecure, tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- if and .Values.metrics.podMonitor (not .Values.metrics.enabled) }}
{{- fail "metrics.podMonitor needs metrics.enabled" }}
{{- end }}
{{- $model := .Values.model }}
{{- if and (or $model.path (toString $model.layers)) (not $model.claimName) }}
{{- fail "model.path and model.layers need model.claimName" }}
{{- end }}
{{- $shards := int .Values.shards }}
{{- if and (gt $shards 1) (not $model.claimName) }}
{{- fail "shards needs model.claimName" }}
{{- end }}
{{- if and $model.placement (eq $shards 1) }}
{{- fail "model.placement needs shards" }}
{{- end }}
{{- range $number, $_ := .Values.shardOverrides }}
{{- if not (has $number (until $shards | toStrings)) }}
{{- fail (printf "shardOverrides has %s, but the shards are 0 to %d" $number (sub $shards 1)) }}
{{- end }}
{{- end }}
{{- range $shard := include "moed.shards" . | fromJsonArray }}
{{- $shared := list (dict "name" "socket" "mountPath" "/run/moed") (dict "name" "shared-memory" "mountPath" "/dev/shm") }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq .Values.device "cuda" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
---
# A StatefulSet, because a buffer belongs to one server, which therefore needs a lasting name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- toYaml .metadata | nindent 2 }}
spec:
  serviceName: {{ include "moed.name" $ }}
  podManagementPolicy: Parallel
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- toYaml .selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (deepCopy .selector) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- if $model.placement }}
        # A server reads the file once, so a new one must restart it.
        checksum/placement: {{ sha256sum $model.placement | quote }}
        {{- end }}
        {{- if .Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.leaveSeconds .Values.drainSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: moed
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --listen=0.0.0.0:{{ .Values.port }},unix:/run/moed/moed.sock
            - --device={{ eq .Values.device "cuda" | ternary "cuda:0" "cpu" }}
            {{- if $model.claimName }}
            - {{ printf "--model=/models/%s" $model.path | quote }}
            {{- end }}
            {{- if toString $model.layers }}
            - {{ printf "--layers=%v" $model.layers | quote }}
            {{- end }}
            {{- if gt $shards 1 }}
            - --shard={{ .number }}/{{ $shards }}
            {{- end }}
            {{- if $model.placement }}
            - --placement=/etc/moed/placement/placement.json
            {{- end }}
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-format=json
            {{- if .Values.metrics.enabled }}
            - --metrics-listen=0.0.0.0:{{ .Values.metrics.port }}
            - --insecure-metrics
            {{- end }}
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/etc/moed/tls/tls.crt
            - --tls-key=/etc/moed/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCaSecretName }}
            - --tls-client-ca=/etc/moed/client-ca/ca.crt
            {{- end }}
            {{- if $secrets.tokens }}
            - --token-file=/etc/moed/tokens/tokens
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .Values.port }}}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          startupProbe:
            {{- include "moed.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ $model.claimName | empty | ternary 60 (div (add1 $model.loadSeconds) 2) }}
          readinessProbe:
            {{- include "moed.probe" . | nindent 12 }}
            periodSeconds: 5
          livenessProbe:
            {{- include "moed.probe" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: {{ .Values.leaveSeconds }}}
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- toYaml $shared | nindent 12 }}
            {{- if $model.claimName }}
            - {name: model, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $model.placement }}
            - {name: placement, mountPath: /etc/moed/placement, readOnly: true}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/moed/{{ $folder }}, readOnly: true}
            {{- end }}
        {{- if $secrets.tokens }}
        {{- $shared = append $shared (dict "name" "tokens" "mountPath" "/etc/moed/tokens" "readOnly" true) }}
        {{- end }}
        {{- range .Values.sidecars }}
        - {{ set (deepCopy .) "volumeMounts" (concat $shared (.volumeMounts | default list)) | toJson }}
        {{- end }}
      volumes:
        - name: socket
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory | quote }}}
        {{- if $model.claimName }}
        - name: model
          persistentVolumeClaim: {claimName: {{ quote $model.claimName }}, readOnly: true}
        {{- end }}
        {{- if $model.placement }}
        - name: placement
          configMap: {name: {{ include "moed.name" $ }}}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $shard.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
