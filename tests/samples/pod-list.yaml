apiVersion: v1
items:
- apiVersion: v1
  kind: Pod
  metadata:
    annotations:
      podherd.dev/main-container: worker
    creationTimestamp: "2026-12-25T09:26:50Z"
    deletionGracePeriodSeconds: 3600
    deletionTimestamp: "2026-12-25T10:26:50Z"
    generation: 2
    labels:
      spark-app-selector: app-1
      team: ads
    name: driver
    namespace: default
    ownerReferences:
    - apiVersion: batch/v1
      controller: true
      kind: Job
      name: etl
      uid: "1"
    resourceVersion: "203"
    uid: dfba2b81-0f0e-456e-b186-bca95a6be6e1
  spec:
    activeDeadlineSeconds: 600
    containers:
    - image: busybox
      imagePullPolicy: Always
      name: worker
      resources: {}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
    - image: busybox
      imagePullPolicy: Always
      name: istio-proxy
      resources: {}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
    dnsPolicy: ClusterFirst
    enableServiceLinks: true
    initContainers:
    - image: busybox
      imagePullPolicy: Always
      name: setup
      resources:
        limits:
          ephemeral-storage: 1Gi
        requests:
          ephemeral-storage: 1Gi
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
    nodeName: node-1
    preemptionPolicy: PreemptLowerPriority
    priority: 0
    restartPolicy: Never
    schedulerName: default-scheduler
    securityContext: {}
    terminationGracePeriodSeconds: 3600
    tolerations:
    - effect: NoExecute
      key: node.kubernetes.io/not-ready
      operator: Exists
      tolerationSeconds: 300
    - effect: NoExecute
      key: node.kubernetes.io/unreachable
      operator: Exists
      tolerationSeconds: 300
    volumes:
    - emptyDir:
        sizeLimit: 1Mi
      name: tmp
  status:
    conditions:
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T09:26:50Z"
      message: 'Eviction API: evicting'
      reason: EvictionByEvictionAPI
      status: "True"
      type: DisruptionTarget
    containerStatuses:
    - image: busybox
      imageID: ""
      lastState: {}
      name: worker
      ready: false
      restartCount: 0
      state:
        terminated:
          exitCode: 143
          finishedAt: "2026-12-25T09:26:50Z"
          reason: Error
          startedAt: "2026-12-25T09:26:50Z"
    - image: busybox
      imageID: ""
      lastState: {}
      name: istio-proxy
      ready: false
      restartCount: 0
      state:
        running:
          startedAt: "2026-12-25T09:26:50Z"
    initContainerStatuses:
    - image: busybox
      imageID: ""
      lastState: {}
      name: setup
      ready: false
      restartCount: 0
      state:
        terminated:
          exitCode: 0
          finishedAt: "2026-12-25T09:26:50Z"
          reason: Completed
          startedAt: "2026-12-25T09:26:50Z"
    phase: Running
    podIP: 192.0.2.9
    podIPs:
    - ip: 192.0.2.9
    qosClass: BestEffort
    startTime: "2026-12-25T09:26:50Z"
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-12-25T09:26:50Z"
    generation: 1
    labels:
      team: ads
    name: waits
    namespace: default
    resourceVersion: "205"
    uid: bbd42234-a0b1-4c65-90ec-1fcc55532d77
  spec:
    containers:
    - image: busybox
      imagePullPolicy: Always
      name: worker
      resources: {}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
    dnsPolicy: ClusterFirst
    enableServiceLinks: true
    nodeName: node-1
    preemptionPolicy: PreemptLowerPriority
    priority: 0
    restartPolicy: Never
    schedulerName: default-scheduler
    securityContext: {}
    terminationGracePeriodSeconds: 3600
    tolerations:
    - effect: NoExecute
      key: node.kubernetes.io/not-ready
      operator: Exists
      tolerationSeconds: 300
    - effect: NoExecute
      key: node.kubernetes.io/unreachable
      operator: Exists
      tolerationSeconds: 300
  status:
    containerStatuses:
    - image: busybox
      imageID: ""
      lastState: {}
      name: worker
      ready: false
      restartCount: 0
      state:
        waiting:
          message: not found
          reason: ErrImagePull
    phase: Pending
    qosClass: BestEffort
    startTime: "2026-12-25T09:26:50Z"
kind: List
metadata:
  resourceVersion: ""
