{{- /*
An upgrade finds these with `lookup`, and keeps them. Under `helm template`, and so under Argo CD,
that finds nothing and they come out anew. They are immutable so that the API server then refuses
the new ones, which would cut off every agent and user.
*/ -}}
{{- if not .Values.agentTokenSecret }}
{{- $name := include "grouphead.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  {{- $kept | default (dict "token" (printf "grouphead_%s" (randAlphaNum 43) | b64enc)) | toYaml | nindent 2 }}
{{- end }}

{{- if not .Values.tlsSecret }}
{{- $days := 3650 }}
{{- $authority := dict }}
{{- $authorityName := printf "%s-ca" .Release.Name }}
{{- with (lookup "v1" "Secret" .Release.Namespace $authorityName).data }}
{{- $authority = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $authority = genCA (printf "Grouphead %s" .Release.Name) $days }}
{{- end }}
---
# No pod mounts this.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $authorityName }}
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
immutable: true
data:
  tls.crt: {{ $authority.Cert | b64enc }}
  tls.key: {{ $authority.Key | b64enc }}

{{- $name := include "grouphead.tlsSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
type: kubernetes.io/tls
immutable: true
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- /* Loopback is for `kubectl port-forward`. */}}
  {{- $addresses := list "127.0.0.1" "::1" }}
  {{- $hosts := list (include "grouphead.host" .) (include "grouphead.coordinator" .) "localhost" }}
  {{- range .Values.names }}
  {{- if regexMatch "^[0-9.]+$|:" . }}
  {{- $addresses = append $addresses . }}
  {{- else }}
  {{- $hosts = append $hosts . }}
  {{- end }}
  {{- end }}
  {{- $pair := genSignedCert "grouphead" $addresses $hosts $days $authority }}
  ca.crt: {{ $authority.Cert | b64enc }}
  tls.crt: {{ $pair.Cert | b64enc }}
  tls.key: {{ $pair.Key | b64enc }}
  {{- end }}
{{- end }}
