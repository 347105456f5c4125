"""The line that installs the agent on a new board.

It needs only Python, which the agent needs too. It fetches the CA that the token pins, checks it,
and trusts nothing else for the script. So it lasts as long as its token, through upgrades and new
CAs. Like the agent, it ignores the dates on certificates: a new board has no clock.
"""

import shlex

PATH = "/install/v1"

_FETCH_AND_RUN = (
    "import base64,hashlib,json,ssl,sys",
    "from urllib.request import urlopen as get",
    'sys.excepthook=lambda t,e,b:print("Error:",e,file=sys.stderr)',
    'url,_,pin,*_=json.loads(base64.urlsafe_b64decode(sys.argv[1][5:]+"=="))',
    f'url+="{PATH}/"',
    'ca=get(url+"authorities/"+pin,None,60,context=ssl._create_unverified_context()).read(9999)',
    'hashlib.sha256(ca).hexdigest()==pin or sys.exit("Error: another server made this token.")',
    "tls=ssl.create_default_context(cadata=ca)",
    "tls.verify_flags|=0x200000",
    'exec(get(url+"script",None,60,context=tls).read())',
)


def install_command(token: str) -> str:
    return shlex.join(["python3", "-I", "-c", ";".join(_FETCH_AND_RUN), token])
