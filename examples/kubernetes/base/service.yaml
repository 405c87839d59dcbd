apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector:
    app.kubernetes.io/name: engine
  ports:
    - {name: http, port: 8000, targetPort: http}
