"""OpenTelemetry's profile messages, from opentelemetry-proto, and the attributes that opstore maps."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.profiles.v1development import profiles_pb2
from opentelemetry.proto.resource.v1 import resource_pb2

ATTRIBUTE_BY_CONTEXT_FIELD = frozendict(
    comm="thread.name",
    pid="process.pid",
    tid="thread.id",
    cpu="cpu.logical_number",
    cgroup="process.linux.cgroup",
)
BUILD_ID_ATTRIBUTE = "process.executable.build_id.gnu"
HOST_ATTRIBUTE = "host.name"


def build_profiles_class(*raw_messages: str) -> Any:
    """Return a ProfilesData class in which messages of the types `raw_messages` are left as bytes."""
    pool, package = descriptor_pool.DescriptorPool(), profiles_pb2.DESCRIPTOR.package
    raw_type_names = {f".{package}.{name}" for name in raw_messages}
    for module in (common_pb2, resource_pb2, profiles_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in message.field:
                if field.type_name in raw_type_names:
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.ProfilesData"))
