# An image's SBOM lists what is installed in it: Debian's packages and Python's.
output: cyclonedx-json@1.6=/usr/share/sbom.cdx.json
default-catalogers: [dpkg-db-cataloger, python-installed-package-cataloger]
select-catalogers: [-file]
exclude: [./dev, ./proc, ./sys, ./syft]
file:
  metadata:
    selection: none
cache:
  ttl: 0
check-for-app-update: false
