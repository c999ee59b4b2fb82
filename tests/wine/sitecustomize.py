"""What Python needs under Wine 8, and not on Windows: there `platform` crashes when it asks WMI."""

import sys

sys.modules["_wmi"] = None
