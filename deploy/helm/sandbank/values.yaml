# Required: an image built from deploy/Dockerfile.
image: ""
imagePullSecrets: []
nodes: 3

# Required: the bucket that all nodes share, as s3://, gs:// or az://.
store: ""
# Required: a Secret whose keys become variables. It has SANDBANK_API_KEY, and the store's keys
# (such as AWS_ACCESS_KEY_ID) unless the service account carries an identity.
existingSecret: ""
serviceAccountAnnotations: {}

# How long a silent node keeps its sandboxes.
lease: 15s
# How much work a lost node can take with it.
snapshotInterval: 60s
# A drain takes a snapshot of every sandbox on the node.
drainSeconds: 600
# More of the server's config, as TOML.
config: ""

# Each node's own volume. It must be a block device with ext4, XFS or Btrfs, and not NFS.
storage:
  size: 200Gi
  className: ""

# Sandboxes use their node's memory and processors, so ask for most of a machine.
resources:
  requests:
    cpu: "2"
    memory: 8Gi
nodeSelector: {}
tolerations: []

service:
  type: ClusterIP
  port: 7263
# Keeps other pods from the nodes' own port.
networkPolicy: true
