"""TensorFlow, and every private part of it that fedcomp uses. Importing this module loads it."""

import importlib
from typing import Any

from fedcomp.local.tensorflow.loading import import_tensorflow

tf: Any = import_tensorflow()

eager_context: Any = importlib.import_module("tensorflow.python.eager.context")
eager_execute: Any = importlib.import_module("tensorflow.python.eager.execute")
func_graph: Any = importlib.import_module("tensorflow.python.framework.func_graph")
resource_variables: Any = importlib.import_module("tensorflow.python.ops.resource_variable_ops")
StagingError: Any = importlib.import_module("tensorflow.python.autograph.impl.api").StagingError
saved_functions: Any = importlib.import_module(
    "tensorflow.python.saved_model.function_deserialization"
)
