apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ toJson .Values.service.type }}
  selector:
    app.kubernetes.io/instance: {{ quote .Release.Name }}
    app.kubernetes.io/name: engine
  ports:
    - {name: http, port: 8000, targetPort: http}
