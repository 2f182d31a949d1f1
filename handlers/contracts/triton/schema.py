"""Reads config.pbtxt with protobuf, into the JSON form that Triton gives to clients and scripts.

The text format needs only the fields' names and types, so those are listed here. tritonclient has
them too, but would bring gRPC and its version limits into the server. A test compares the two.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from ....configs import LoadError

# A field is written NAME:TYPE, or just NAME for a string. The type *TYPE is a list, and KEY>VALUE
# is a map. The fields of a message that start with | form a oneof.
_MESSAGES = {
    "ModelConfig": """name platform backend runtime version_policy:VersionPolicy
        max_batch_size:int32 input:*Input output:*Output batch_input:*BatchInput
        batch_output:*BatchOutput optimization:Optimization |dynamic_batching:DynamicBatching
        |sequence_batching:SequenceBatching |ensemble_scheduling:Ensemble
        instance_group:*InstanceGroup default_model_filename cc_model_filenames:string>string
        metric_tags:string>string parameters:string>Parameter model_warmup:*Warmup
        model_operations:Operations model_transaction_policy:TransactionPolicy
        model_repository_agents:Agents response_cache:Switch model_metrics:Metrics""",
    "VersionPolicy": "|latest:Latest |all:All |specific:Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:*int64",
    "Input": """name data_type:DataType format:Format dims:*int64 reshape:Reshape
        is_shape_tensor:bool allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name data_type:DataType dims:*int64 reshape:Reshape label_filename
        is_shape_tensor:bool is_non_linear_format_io:bool""",
    "Reshape": "shape:*int64",
    "BatchInput": "kind:BatchInputKind target_name:*string data_type:DataType source_input:*string",
    "BatchOutput": "target_name:*string kind:BatchOutputKind source_input:*string",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch
        gather_kernel_buffer_threshold:uint32 eager_batching:bool""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:*GraphSpec output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:string>Shape graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:string>Shape",
    "Shape": "dim:*int64",
    "Accelerators": "gpu_execution_accelerator:*Plugin cpu_execution_accelerator:*Plugin",
    "Plugin": "name parameters:string>string",
    "Switch": "enable:bool",
    "DynamicBatching": """preferred_batch_size:*int32 max_queue_delay_microseconds:uint64
        preserve_ordering:bool priority_levels:uint64 default_priority_level:uint64
        default_queue_policy:QueuePolicy priority_queue_policy:uint64>QueuePolicy""",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64
        allow_timeout_override:bool max_queue_size:uint32""",
    "SequenceBatching": """|direct:Direct |oldest:Oldest max_sequence_idle_microseconds:uint64
        control_input:*ControlInput state:*State iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:*int32
        max_queue_delay_microseconds:uint64 preserve_ordering:bool""",
    "ControlInput": "name control:*Control",
    "Control": """kind:ControlKind int32_false_true:*int32 fp32_false_true:*float
        bool_false_true:*bool data_type:DataType""",
    "State": """input_name output_name data_type:DataType dims:*int64 initial_state:*InitialState
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "data_type:DataType dims:*int64 |zero_data:bool |data_file name",
    "Ensemble": "step:*Step max_inflight_requests:uint32",
    "Step": """model_name model_version:int64 input_map:string>string output_map:string>string
        model_namespace""",
    "InstanceGroup": """name kind:InstanceKind count:int32 rate_limiter:RateLimiter gpus:*int32
        secondary_devices:*Device profile:*string passive:bool host_policy""",
    "RateLimiter": "resources:*Resource priority:uint32",
    "Resource": "name global:bool count:uint32",
    "Device": "kind:DeviceKind device_id:int64",
    "Parameter": "string_value",
    "Warmup": "name batch_size:uint32 inputs:string>WarmupInput count:uint32",
    "WarmupInput": """data_type:DataType dims:*int64 |zero_data:bool |random_data:bool
        |input_data_file""",
    "Operations": "op_library_filename:*string",
    "TransactionPolicy": "decoupled:bool",
    "Agents": "agents:*Plugin",
    "Metrics": "metric_control:*MetricControl",
    "MetricControl": "metric_identifier:MetricIdentifier |histogram_options:Histogram",
    "MetricIdentifier": "family",
    "Histogram": "buckets:*double",
}
# Each enum is a prefix and its values' names without that prefix. Values are numbered from 0.
_ENUMS = {
    "DataType": (
        "TYPE_",
        "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16",
    ),
    "Format": ("FORMAT_", "NONE NHWC NCHW"),
    "BatchInputKind": (
        "BATCH_",
        """ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT_WITH_ZERO
        MAX_ELEMENT_COUNT_AS_SHAPE ITEM_SHAPE ITEM_SHAPE_FLATTEN""",
    ),
    "BatchOutputKind": ("BATCH_", "SCATTER_WITH_INPUT_SHAPE"),
    "Priority": ("PRIORITY_", "DEFAULT MAX MIN"),
    "TimeoutAction": ("", "REJECT DELAY"),
    "ControlKind": ("CONTROL_SEQUENCE_", "START READY END CORRID"),
    "InstanceKind": ("KIND_", "AUTO GPU CPU MODEL"),
    "DeviceKind": ("KIND_", "NVDLA"),
}
_Field = descriptor_pb2.FieldDescriptorProto


def parse(text: str, name: str) -> dict[str, Any]:
    """Parse config.pbtxt, adding the defaults that Triton sets before it reads the model's file."""
    config = message_class()()
    try:
        text_format.Parse(text, config)
    except text_format.ParseError as error:
        raise LoadError(f"config.pbtxt cannot be read: {str(error)[:400]}") from None
    config.name = config.name or name
    if not config.version_policy.ListFields():
        config.version_policy.latest.num_versions = 1
    if not config.HasField("ensemble_scheduling"):
        for buffer in ("input_pinned_memory", "output_pinned_memory"):
            if not config.optimization.HasField(buffer):
                getattr(config.optimization, buffer).enable = True
        if not config.instance_group:
            config.instance_group.add(name=config.name)
    for number, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{number}", group.count or 1
    return _plain(config)


@lru_cache(None)
def message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="config.proto", syntax="proto3")
    for name, (prefix, values) in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=prefix + value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if "|" in fields:
            message.oneof_decl.add(name="choice")
        for field in fields.split():
            _add_field(message, *field.split(":"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelConfig"))


def _add_field(message: Any, name: str, kind: str = "string") -> None:
    field = message.field.add(name=name.lstrip("|"), number=len(message.field) + 1)
    field.label = _Field.LABEL_REPEATED if {"*", ">"} & set(kind) else _Field.LABEL_OPTIONAL
    if name.startswith("|"):
        field.oneof_index = 0
    kind = kind.lstrip("*")
    if ">" in kind:
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        for part, its_kind in zip(("key", "value"), kind.split(">")):
            _add_field(entry, part, its_kind)
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif kind in _MESSAGES or kind in _ENUMS:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")


def _plain(message: Any) -> dict[str, Any]:
    """Convert a message to a dict. Protobuf's own JSON would quote `dims` and put defaults last."""
    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            found[field.name] = {str(key): _value(inner, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            found[field.name] = [_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            found[field.name] = _value(field, value)
    return found


def _value(field: Any, value: Any) -> Any:
    if not field.enum_type:
        return _plain(value) if field.message_type else value
    if value not in field.enum_type.values_by_number:
        raise LoadError(f"config.pbtxt cannot be read: {value} is no value of {field.name}.")
    return field.enum_type.values_by_number[value].name
