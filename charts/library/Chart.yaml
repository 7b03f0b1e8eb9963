apiVersion: v2
name: ccm-library
description: The templates that every provider's chart shares
type: library
version: 0.3.0
