{{/* Short enough to take a suffix such as -dashboards within 63 characters. */}}
{{- define "gpuprobe.name" -}}
{{- ternary .Release.Name (printf "%s-gpuprobe" .Release.Name) (contains "gpuprobe" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpuprobe.selector" -}}
app.kubernetes.io/name: gpuprobe
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gpuprobe.labels" -}}
{{ include "gpuprobe.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "gpuprobe.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/docker/Dockerfile" .Values.image.repository -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* The kubelet has no password or client certificate, so behind a web config it can only see that the port is open. */}}
{{- define "gpuprobe.check" -}}
{{- if .guarded -}}
tcpSocket: {port: metrics}
{{- else -}}
httpGet: {path: {{ .path }}, port: metrics}
{{- end }}
timeoutSeconds: 5
{{- end -}}

{{/* `lookup` finds nothing without a cluster, as under `helm template`, and the usual class is then assumed. */}}
{{- define "gpuprobe.runtimeClass" -}}
{{- if ne .runtimeClassName "auto" -}}
{{- .runtimeClassName -}}
{{- else if not .driverLibraries -}}
{{- if or (not (lookup "v1" "Namespace" "" "kube-system")) (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia") -}}
nvidia
{{- end -}}
{{- end -}}
{{- end -}}
