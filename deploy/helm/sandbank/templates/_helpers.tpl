{{- define "sandbank.labels" -}}
app.kubernetes.io/name: sandbank
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandbank.config" -}}
listen = "0.0.0.0:7263"
data_dir = "/var/lib/sandbank/data"
store = {{ required "set store to the URL of a bucket" .Values.store | quote }}
{{ .Values.config }}

[cluster]
name = {{ .Release.Name | quote }}
lease = {{ .Values.lease | quote }}
snapshot_interval = {{ .Values.snapshotInterval | quote }}
{{- end }}
