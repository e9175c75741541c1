# Makes each node an RDMA peer: runs urnicd on the node's interface, puts the shim and a CDI spec on
# the node, and offers that device to pods. The image is built from the Dockerfile in this folder.
apiVersion: v1
kind: Namespace
metadata:
  name: urnic
  labels:
    # The lower levels forbid hostNetwork, hostPath and the daemon's capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: urnic
  namespace: urnic
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: urnic
  template:
    metadata:
      labels:
        app.kubernetes.io/name: urnic
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        seccompProfile:
          type: RuntimeDefault

      initContainers:
        - name: install
          image: urnic-node
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              # Running programs have the old shim mapped, so it must not be written over.
              cp -r --remove-destination /opt/urnic/bin /opt/urnic/lib /var/lib/urnic
              # The spec names the shim of the urnic that writes it, so that must be the node's.
              /var/lib/urnic/bin/urnic cdi --spec-dir /run/cdi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # The paths are the same as on the node, because they go into the spec.
          volumeMounts:
            - {name: files, mountPath: /var/lib/urnic}
            - {name: socket, mountPath: /run/urnic, readOnly: true}
            - {name: cdi, mountPath: /run/cdi}

      containers:
        - name: urnicd
          image: urnic-node
          imagePullPolicy: IfNotPresent
          env:
            # If this is empty, urnicd takes the interface that has the node's address.
            - name: INTERFACE
              value: ''
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          command:
            - sh
            - -ec
            - |
              : "${INTERFACE:=$(ip -oneline address show to "$NODE_IP" | awk '{print $2; exit}')}"
              : "${INTERFACE:?no interface has the address $NODE_IP, so name one in the DaemonSet}"
              # Only a pod that is given the socket can reach it, and it may run as any user.
              exec urnicd --interface "$INTERFACE" --set access.mode=0666
          readinessProbe:
            exec:
              command: [urnic, device]
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # IPC_LOCK lets the interface's rings have their full size.
              add: [NET_RAW, NET_ADMIN, IPC_LOCK]
          volumeMounts:
            - {name: socket, mountPath: /run/urnic}

        - name: device-plugin
          image: urnic-node
          imagePullPolicy: IfNotPresent
          command: [python3, /opt/urnic/device_plugin.py, /run/cdi/urnic-all.json]
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/urnic, readOnly: true}
            - {name: cdi, mountPath: /run/cdi, readOnly: true}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}

      volumes:
        - name: files
          hostPath: {path: /var/lib/urnic, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/urnic, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}
        - name: plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
