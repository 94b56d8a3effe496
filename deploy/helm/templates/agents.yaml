{{- $all := .Values.agents }}
{{- $seen := list }}
{{- range $group := $all.groups | default (list dict) }}
{{- if has $group.name $seen }}
{{- fail (printf "agents.groups: two are named %q; rename one" $group.name) }}
{{- end }}
{{- $seen = append $seen $group.name }}
{{- $suffix := empty $group.name | ternary "" (print "-" $group.name) }}
{{- $own := mergeOverwrite (deepCopy $all) $group }}
{{- $resources := $own.resources }}
{{- if contains `"nvidia.com/gpu"` (toJson $resources) }}
{{- fail "agents.resources: give the number of GPUs as `gpus`, and not as nvidia.com/gpu" }}
{{- end }}
{{- if hasKey $own.env "NVIDIA_VISIBLE_DEVICES" }}
{{- fail "agents.env: NVIDIA_VISIBLE_DEVICES would override the device plugin's choice; give `gpus` instead" }}
{{- end }}
{{- $env := dict "HOME" "/var/lib/grouphead/cache" }}
{{- if $own.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
{{- else }}
{{- /* With no limit on its CPU time, a pod would take the node's cores for its own. */}}
{{- $env = set $env "OMP_NUM_THREADS" "1" }}
{{- /* NVIDIA's base images say "all", which would show its jobs the GPUs of other pods. */}}
{{- $env = set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end }}
{{- /* A pod that has two volumes of one claim never starts, so their mounts share the first. */}}
{{- $empty := dict "emptyDir" dict }}
{{- $wanted := list (dict "name" "work" "path" "/var/lib/grouphead/work" "volume" ($own.workVolume | default $empty) "writable" true) }}
{{- $wanted = append $wanted (dict "name" "cache" "path" "/var/lib/grouphead/cache" "volume" ($own.cacheVolume | default $empty) "writable" true) }}
{{- range $index, $data := $own.data }}
{{- $wanted = append $wanted (merge (dict "name" (printf "data-%d" $index)) $data) }}
{{- end }}
{{- $volumes := dict }}
{{- $mounts := list }}
{{- range $wanted }}
{{- $key := hasKey .volume "persistentVolumeClaim" | ternary (print "claim " (dig "persistentVolumeClaim" "claimName" "" .volume)) .name }}
{{- $first := get $volumes $key | default . }}
{{- if not (deepEqual $first.volume .volume) }}
{{- fail (printf "agents: the %s is given twice, in different ways; use `writable` for each path" $key) }}
{{- end }}
{{- $volumes = set $volumes $key $first }}
{{- $mount := dict "name" $first.name "mountPath" .path "readOnly" (not .writable) }}
{{- $mounts = append $mounts (merge $mount (pick . "subPath")) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $.Release.Name }}-agent{{ $suffix }}
  labels:
    {{- include "grouphead.labels" $ | nindent 4 }}
spec:
  # One by one, they would stop a job once for each node, and run it on a mix of versions.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
  selector:
    matchLabels:
      {{- include "grouphead.labels" $ | nindent 6 }}
      app.kubernetes.io/component: agent
      grouphead/group: agent{{ $suffix }}
  template:
    metadata:
      labels:
        {{- include "grouphead.labels" $ | nindent 8 }}
        app.kubernetes.io/component: agent
        grouphead/group: agent{{ $suffix }}
      annotations: {{ toJson $own.podAnnotations }}
    spec:
      {{- include "grouphead.pod" $ | nindent 6 }}
      # An agent waits up to 600 s for the coordinator, and for its jobs' checkpoints to reach it.
      terminationGracePeriodSeconds: 630
      # It has no fsGroup, for which the kubelet would change the owner of every file of the data.
      securityContext:
        {{- mergeOverwrite (include "grouphead.podSecurity" $ | fromYaml) $own.podSecurityContext | toYaml | nindent 8 }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      {{- with $own.runtimeClassName }}
      runtimeClassName: {{ toJson . }}
      {{- end }}
      {{- if $own.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: agent
          image: {{ toJson $.Values.image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          # The image's own folder is in /home, which a data volume may cover.
          workingDir: /
          args:
            - agent
            - --name=$(POD_NODE){{ $suffix }}
            - --address={{ include "grouphead.host" $ }}:7420
            - --tls-ca=/etc/grouphead/tls/ca.crt
            - --token-file=/etc/grouphead/agent/token
            - --work=/var/lib/grouphead/work
            # Bubblewrap cannot work in a pod that has no privileges.
            - --sandbox=off
            {{- if $own.gpus }}
            # If it finds no GPU, it is to fail, and not to offer its cores instead.
            - --cpu-workers=0
            {{- else }}
            - --gpus=none
            - --cpu-workers=$(POD_CORES)
            {{- end }}
            {{- range $own.args }}
            - {{ include "grouphead.literal" . }}
            {{- end }}
          env:
            - name: POD_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_CORES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu, divisor: "1"}
            {{- range $name, $value := mergeOverwrite $env $own.env }}
            - name: {{ toJson $name }}
              value: {{ include "grouphead.literal" $value }}
            {{- end }}
          # Only readiness depends on the coordinator, since the other two would kill the jobs.
          startupProbe:
            {{- include "grouphead.touched" "alive" | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 300
            terminationGracePeriodSeconds: 30
          readinessProbe:
            {{- include "grouphead.touched" "attached" | nindent 12 }}
            periodSeconds: 5
          livenessProbe:
            {{- include "grouphead.touched" "alive" | nindent 12 }}
            periodSeconds: 30
            failureThreshold: 6
            terminationGracePeriodSeconds: 30
          resources: {{ toJson $resources }}
          securityContext:
            {{- mergeOverwrite (include "grouphead.containerSecurity" $ | fromYaml) $own.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: authority, mountPath: /etc/grouphead/tls, readOnly: true}
            - {name: token, mountPath: /etc/grouphead/agent, readOnly: true}
            {{- range $mounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ toJson $own.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        # Agents run users' code, so they must not get the key.
        - name: authority
          secret:
            secretName: {{ include "grouphead.tlsSecret" $ | toJson }}
            items:
              - {key: ca.crt, path: ca.crt}
        - name: token
          secret:
            secretName: {{ include "grouphead.tokenSecret" $ | toJson }}
            items:
              - {key: token, path: token}
        {{- range $volumes }}
        - name: {{ .name }}
          {{- toYaml .volume | nindent 10 }}
        {{- end }}
{{- end }}
