{{- $name := include "grouphead.coordinator" . }}
{{- $host := include "grouphead.host" . }}
{{- $own := .Values.coordinator }}
{{- if not $own.storage.claim }}
---
# Not one of the StatefulSet's volumeClaimTemplates, whose size no upgrade could change.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-state
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.storage.className }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson $own.storage.size }}
{{- end }}
---
# Unlike a Deployment, it starts no new pod until the old one has let go of the state folder.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels:
    {{- include "grouphead.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # Otherwise a pod that never got ready would hold up the upgrade that mends it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "grouphead.labels" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels:
        {{- include "grouphead.labels" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
    spec:
      {{- include "grouphead.pod" . | nindent 6 }}
      securityContext:
        {{- include "grouphead.podSecurity" . | nindent 8 }}
        fsGroup: 10001
        # Otherwise every start would walk all the jobs' files.
        fsGroupChangePolicy: OnRootMismatch
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      # For commands under `kubectl exec`, since not every network lets a pod reach its own Service.
      hostAliases:
        - {ip: 127.0.0.1, hostnames: [{{ $host }}]}
      containers:
        - name: coordinator
          image: {{ $own.image | default .Values.image | toJson }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            - --no-agent
            - --listen=0.0.0.0:7420
            - --web=0.0.0.0:7421
            {{- if .Values.metrics }}
            - --metrics=0.0.0.0:9420
            {{- end }}
            - --state=/var/lib/grouphead/state
            - --tls-cert=/etc/grouphead/tls/tls.crt
            - --tls-key=/etc/grouphead/tls/tls.key
            - --agent-token-file=/etc/grouphead/agent/token
            # Agents cannot reach a new coordinator until the Service has found it ready.
            - --host-timeout=60
            {{- range concat (list $name $host .Values.ingress.host) .Values.names | compact | uniq }}
            - {{ printf "--web-name=%s" . | toJson }}
            {{- end }}
            {{- range $own.args }}
            - {{ include "grouphead.literal" . }}
            {{- end }}
          # They make `kubectl exec POD -- grouphead ...` an admin's command.
          env:
            - {name: GROUPHEAD_ADDRESS, value: "{{ $host }}:7420"}
            - {name: GROUPHEAD_TLS_CA, value: /etc/grouphead/tls/ca.crt}
            - {name: GROUPHEAD_TOKEN_FILE, value: /var/lib/grouphead/state/admin.token}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: dashboard, containerPort: 7421}
            {{- if .Values.metrics }}
            - {name: metrics, containerPort: 9420}
            {{- end }}
          # An upgrade may have a large database to migrate.
          startupProbe:
            {{- include "grouphead.answers" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            {{- include "grouphead.answers" . | nindent 12 }}
            periodSeconds: 5
          livenessProbe:
            {{- include "grouphead.answers" . | nindent 12 }}
            periodSeconds: 20
            failureThreshold: 6
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "grouphead.containerSecurity" . | nindent 12 }}
          # With a subPath, a renewed certificate would not appear.
          volumeMounts:
            - {name: state, mountPath: /var/lib/grouphead/state}
            - {name: tls, mountPath: /etc/grouphead/tls, readOnly: true}
            - {name: token, mountPath: /etc/grouphead/agent, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ $own.storage.claim | default (printf "%s-state" .Release.Name) | toJson }}
        - name: tls
          secret:
            secretName: {{ include "grouphead.tlsSecret" . | toJson }}
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              - {key: ca.crt, path: ca.crt}
        - name: token
          secret:
            secretName: {{ include "grouphead.tokenSecret" . | toJson }}
            items:
              - {key: token, path: token}
        - name: tmp
          emptyDir: {}
