"""The child's side of `launch.call_in_child`."""

import json
import pkgutil
import sys

if __name__ == "__main__":
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
