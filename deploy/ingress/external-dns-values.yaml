# Values of the external-dns chart on any provider. See docs/guides/ingress.md.
# Add gateway-httproute once the Gateway API is installed.
sources: [service, ingress]
# Delete no record, so that a name keeps pointing at a kept address while its Service is away.
policy: upsert-only
# Unique among the clusters that share the DNS zone.
txtOwnerId: my-cluster
domainFilters: [example.com]
