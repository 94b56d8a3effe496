{{/* The name of the coordinator's StatefulSet and Service. */}}
{{- define "grouphead.coordinator" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,39}$" .Release.Name) -}}
{{- fail "a release's name must begin with a letter, and have at most 40 characters and no dot" -}}
{{- end -}}
{{ .Release.Name }}-coordinator
{{- end }}

{{/* The name that agents dial, which the certificate must have. */}}
{{- define "grouphead.host" -}}
{{ include "grouphead.coordinator" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Selectors hold these, and a selector cannot change. So they must never name a version. */}}
{{- define "grouphead.labels" -}}
app.kubernetes.io/name: grouphead
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The chart's own certificate is never changed. Other names get another, of the same authority. */}}
{{- define "grouphead.tlsSecret" -}}
{{- $names := .Values.names | toJson | sha256sum | trunc 8 -}}
{{ .Values.tlsSecret | default (printf "%s-tls-%s" .Release.Name $names) }}
{{- end }}

{{- define "grouphead.tokenSecret" -}}
{{ .Values.agentTokenSecret | default (printf "%s-agent-token" .Release.Name) }}
{{- end }}

{{/* A user's text as an argument or a variable's value, in which Kubernetes would expand $(NAME). */}}
{{- define "grouphead.literal" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{/* What the pods of the coordinator and of the agents have in common. */}}
{{- define "grouphead.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
# Otherwise Python is process 1, which ignores SIGTERM until it has set a handler.
shareProcessNamespace: true
{{- with .Values.priorityClassName }}
priorityClassName: {{ toJson . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "grouphead.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{- define "grouphead.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* A probe that passes if the agent has touched this file of its work folder lately. */}}
{{- define "grouphead.touched" -}}
exec:
  command: [sh, -c, "find /var/lib/grouphead/work/{{ . }} -newermt '-30 seconds' | grep -q ."]
timeoutSeconds: 10
{{- end }}

{{/* The kubelet's gRPC probe has no TLS. The dashboard is served by the same event loop. */}}
{{- define "grouphead.answers" -}}
httpGet: {scheme: HTTPS, port: dashboard, path: /static/icon.svg}
timeoutSeconds: 10
{{- end }}
