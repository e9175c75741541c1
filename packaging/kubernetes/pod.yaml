# A pod that uses its node's RDMA device, which daemonset.yaml provides. Its image needs no urnic,
# only the RDMA programs to run.
apiVersion: v1
kind: Pod
metadata:
  name: rdma-example
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
  terminationGracePeriodSeconds: 1
  containers:
    - name: programs
      image: urnic
      imagePullPolicy: IfNotPresent
      command: [sleep, infinity]
      resources:
        limits:
          urnic/rdma: 1
      env:
        # The device has the node's address, not the pod's.
        - name: RDMA_ADDRESS
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
