"""The messages of pprof's profile.proto, built from a descriptor so that no code is generated."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Fields are numbered from 1 in this order; `*` means repeated. Strings are typed as bytes,
# because paths and names need not be UTF-8.
_MESSAGES = {
    "Profile": """*ValueType:sample_type *Sample:sample *Mapping:mapping *Location:location
        *Function:function *bytes:string_table int64:drop_frames int64:keep_frames
        int64:time_nanos int64:duration_nanos ValueType:period_type int64:period *int64:comment
        int64:default_sample_type int64:doc_url""",
    "ValueType": "int64:type int64:unit",
    "Sample": "*uint64:location_id *int64:value *Label:label",
    "Label": "int64:key int64:str int64:num int64:num_unit",
    "Mapping": """uint64:id uint64:memory_start uint64:memory_limit uint64:file_offset
        int64:filename int64:build_id bool:has_functions bool:has_filenames bool:has_line_numbers
        bool:has_inline_frames""",
    "Location": "uint64:id uint64:mapping_id uint64:address *Line:line bool:is_folded",
    "Line": "uint64:function_id int64:line int64:column",
    "Function": "uint64:id int64:name int64:system_name int64:filename int64:start_line",
}


def build_profile_class(raw_message: str = "") -> Any:
    """Return the Profile class, with messages of type `raw_message` left as bytes."""
    file_descriptor = descriptor_pb2.FileDescriptorProto(
        name="profile", package="pprof", syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file_descriptor.message_type.add(name=name)
        for field_number, declaration in enumerate(fields.split(), 1):
            type_name, field_name = declaration.lstrip("*").split(":")
            field = message.field.add(name=field_name, number=field_number)
            field.label = field.LABEL_REPEATED if declaration[0] == "*" else field.LABEL_OPTIONAL
            type_name = "bytes" if type_name == raw_message else type_name
            if type_name in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".pprof.{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("pprof.Profile"))


Profile = build_profile_class()
"""Its string_table contains bytes."""
