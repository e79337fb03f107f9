apiVersion: v2
name: corepin
description: Exclusive, NUMA-aligned CPUs for Guaranteed pods, changed in place
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [cpu, numa, nri, cpuset]
