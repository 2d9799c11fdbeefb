# Headless: DNS lists every ready server of every shard, and clients choose among them. A cluster IP
# would pin each client to one server, since all of its calls share a connection.
apiVersion: v1
kind: Service
metadata:
  {{- include "moed.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "moed.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.port }}, targetPort: grpc, appProtocol: grpc}
