"""The array counterparts of `opstore.model.addresses`. They are aliases, so they only document."""

from opstore.profile.arrays import Addresses, Ints

type FileOffsets = Ints
type LinkAddresses = Addresses
type RuntimeAddresses = Addresses
