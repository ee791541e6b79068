"""onnxruntime's names for mindrt's errors: each catches at least what it would catch there."""

from mindrt import errors
from mindrt.compat.onnxruntime import binding, options, session, values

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
ModelMetadata = session.ModelMetadata
NodeArg = session.NodeArg
IOBinding = binding.IOBinding
OrtValue = values.OrtValue
