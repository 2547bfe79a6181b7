apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandbank.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "sandbank.labels" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.service.port }}
      targetPort: api
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandbank.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "sandbank.labels" . | nindent 4 }}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandbank.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sandbank.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: api}]
    - ports: [{port: nodes}]
      from:
        - podSelector:
            matchLabels: {{- include "sandbank.labels" . | nindent 14 }}
{{- end }}
