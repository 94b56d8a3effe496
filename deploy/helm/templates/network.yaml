{{- $name := include "grouphead.coordinator" . }}
{{- $service := .Values.service }}
{{- if and $service.nodePorts (eq $service.type "ClusterIP") }}
{{- fail "service.nodePorts needs a service.type of NodePort or LoadBalancer" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "grouphead.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - name: grpc
      port: 7420
      {{- with $service.nodePorts.grpc }}
      nodePort: {{ . }}
      {{- end }}
    - name: dashboard
      port: 7421
      appProtocol: https
      {{- with $service.nodePorts.dashboard }}
      nodePort: {{ . }}
      {{- end }}

{{- if .Values.metrics }}
---
# A Service of their own, since they need no token and the other may be open to the outside.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "grouphead.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: metrics, port: 9420, appProtocol: https}
{{- end }}

{{- $ingress := .Values.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}-dashboard
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
  annotations: {{ mergeOverwrite (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") $ingress.annotations | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  # Tokens pass through it, so it always has TLS, if only with the controller's own certificate.
  tls:
    - hosts: [{{ toJson $ingress.host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ toJson . }}
      {{- end }}
  rules:
    - host: {{ toJson $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: dashboard}
{{- else if or $ingress.className $ingress.tlsSecret $ingress.annotations }}
{{- fail "there is no Ingress without ingress.host; give it" }}
{{- end }}

{{- /* A policy does not apply to pods on their host's network. */}}
{{- if and .Values.networkPolicy (not .Values.agents.hostNetwork) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-agents
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "grouphead.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "grouphead.labels" . | nindent 14 }}
              app.kubernetes.io/component: agent
{{- end }}
