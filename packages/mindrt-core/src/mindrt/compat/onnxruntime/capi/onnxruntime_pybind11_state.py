"""What onnxruntime's native module has. Each name for an error catches at least what it would catch there."""

from mindrt import errors
from mindrt.compat.onnxruntime import (
    binding,
    descriptions,
    functions,
    options,
    providers,
    session,
    tool_support,
    values,
)

Fail = errors.MindrtError
InvalidArgument = errors.InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = errors.ModelError
NotImplemented = errors.UnsupportedError
EPFail = errors.DeviceError
EngineError = RuntimeException = errors.RunError

ExecutionMode = options.ExecutionMode
ExecutionOrder = options.ExecutionOrder
GraphOptimizationLevel = options.GraphOptimizationLevel
RunOptions = options.RunOptions
SessionOptions = options.SessionOptions
InferenceSession = Session = session.InferenceSession
ModelMetadata = descriptions.ModelMetadata
NodeArg = descriptions.NodeArg
IOBinding = binding.IOBinding
OrtValue = values.OrtValue

get_all_providers = providers.get_all_providers
get_available_providers = providers.get_available_providers
get_device = providers.get_device
get_version_string = functions.get_version_string
disable_telemetry_events = functions.disable_telemetry_events
enable_telemetry_events = functions.enable_telemetry_events
set_default_logger_severity = functions.set_default_logger_severity
set_default_logger_verbosity = functions.set_default_logger_verbosity
set_seed = functions.set_seed


def __getattr__(name: str) -> object:
    return tool_support.native_helper(name)
