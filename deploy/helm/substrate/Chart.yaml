apiVersion: v2
name: substrate
description: A Grid of Substrate inference servers, and the NATS cluster that joins them
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
