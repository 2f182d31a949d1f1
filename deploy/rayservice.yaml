# A KubeRay RayService. It has not been run on Kubernetes; the tests validate its Serve config.
# Replace the image with your build of deploy/Dockerfile, and the sources with your own.
# It needs KubeRay 1.6, and a Secret named rehost with the keys api-key and state-key. Make each with
# `openssl rand -hex 32`. S3 credentials come from the service account's role, or from a Secret named
# rehost-aws that holds the AWS_ variables. They must allow reading and writing under `state`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rehost
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/rehost
---
# Callers should use KubeRay's Service, rehost-serve-svc, which moves to a new image once that serves.
# KubeRay first makes it only when every application below runs. This Service reaches the pods before
# that, so that `rehost status` can name a bad model. During an upgrade it reaches both clusters.
apiVersion: v1
kind: Service
metadata:
  name: rehost
spec:
  selector: {app: rehost}
  ports:
    - {name: serve, port: 8000}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rehost
spec:
  # A new image starts a second cluster, and the old one serves until every application below runs there.
  upgradeStrategy: {type: NewCluster}
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: ingress
        route_prefix: /
        import_path: rehost.deployments:ingress
        args:
          replicas: {min: 2, max: 8, target: 64}
          # The record of what has been deployed must outlive the head's pod: use S3, or a volume on the head.
          state: s3://my-rehost-state/production
          # To let `rehost deploy` add models, name where they may come from:
          # allow_sources: [s3://my-models/]
      - name: churn
        route_prefix: null
        import_path: rehost.deployments:model
        args:
          source: s3://my-models/churn/model.tar.gz
          cpus: 1
          replicas: {min: 1, max: 10}
      - name: sentiment
        route_prefix: null
        import_path: rehost.deployments:model
        args:
          source: s3://my-models/sentiment/model.tar.gz
          env: {HF_TASK: text-classification}
          gpus: 0.25
          replicas: {min: 0, max: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}  # KubeRay makes Ray's token, and keeps it in a Secret.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # rehost puts no model on a head without cores.
      template:
        metadata: &labels
          labels: {app: rehost}
        spec:
          serviceAccountName: rehost
          securityContext: &security {runAsNonRoot: true}
          containers:
            - name: head
              image: my-registry/rehost:0.1.0
              # On the containers, so that they hold whoever starts Serve.
              env: &env
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "30"}
                - {name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "1000"}
                - {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.25"}
                - {name: RAY_SERVE_HAPROXY_NBTHREAD, value: "1"}
                - {name: RAY_SERVE_HAPROXY_RETRY_ON, value: "conn-failure\n no option splice-request\n option forwardfor header X-Rehost-Caller\n log-format %ci,%b/%s,%HM,%ST,%B,%Ta,%ts\n option dontlog-normal"}
                - name: REHOST_API_KEY
                  valueFrom:
                    secretKeyRef: {name: rehost, key: api-key}
                - name: REHOST_STATE_KEY  # It encrypts the variables' values in `state`.
                  valueFrom:
                    secretKeyRef: {name: rehost, key: state-key}
              envFrom: &credentials
                - secretRef: {name: rehost-aws, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 1
        maxReplicas: 10
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            serviceAccountName: rehost
            securityContext: *security
            containers:
              - name: worker
                image: my-registry/rehost:0.1.0
                env: *env
                envFrom: *credentials
                resources:
                  limits: {cpu: "8", memory: 32Gi}
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            serviceAccountName: rehost
            securityContext: *security
            containers:
              - name: worker
                image: my-registry/rehost:0.1.0
                env: *env
                envFrom: *credentials
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
