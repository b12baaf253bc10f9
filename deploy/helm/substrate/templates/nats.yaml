{{- if .Values.nats.enabled }}
{{- $nats := list . "nats" }}
{{- $name := printf "%s-nats" .Release.Name }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "substrate.labels" $nats | nindent 4 }}
data:
  nats.conf: | {{- .Files.Get "nats.conf" | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "substrate.labels" $nats | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # none is ready before it has found the others
  selector: {{- include "substrate.labels" $nats | nindent 4 }}
  ports:
    - {name: client, port: 4222}
    - {name: cluster, port: 6222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "substrate.labels" $nats | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "substrate.labels" $nats | nindent 6 }}
  template:
    metadata:
      labels: {{- include "substrate.labels" $nats | nindent 8 }}
      annotations:
        checksum/config: {{ .Files.Get "nats.conf" | sha256sum | quote }}
    spec:
      {{- include "substrate.pod" $nats | nindent 6 }}
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          args: [--config, /etc/nats/nats.conf]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- include "substrate.secret" (list . "NATS_PASSWORD") | nindent 12 }}
            - {name: GOMEMLIMIT, valueFrom: {resourceFieldRef: {resource: requests.memory}}}
            - {name: SERVER_NAME, value: '"$(POD_NAME)"'}
            - {name: PASSWORD, value: '"$(NATS_PASSWORD)"'}
            - name: ROUTES
              value: {{ include "substrate.natsUrls" (list . "route" 6222) | splitList "," | toJson | quote }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # Ready means caught up with the others, so that an update never has two of them behind.
          readinessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          # Losing the quorum is no reason for a restart.
          livenessProbe:
            tcpSocket: {port: monitor}
            initialDelaySeconds: 10
            periodSeconds: 30
          resources: {{ toJson .Values.nats.resources }}
          securityContext: {{- include "substrate.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
  volumeClaimTemplates: {{- include "substrate.claim" .Values.nats.storage | nindent 4 }}
{{- end }}
