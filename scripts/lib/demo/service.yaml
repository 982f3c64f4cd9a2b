# A service whose budget allows no disruption. The demo fills in IMAGE.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: IMAGE
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web-budget
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: web}
