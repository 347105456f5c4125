"""The known prompts. They are the same for every model, and hold nothing of any user's."""

from edgefleet_targets.chat.request import ChatRequest, Message

# Some templates would otherwise put today's date into a prompt, or start with a long thought.
STEADY: dict[str, str | bool | int] = {"date_string": "1 Jan 2025", "enable_thinking": False}
EXCHANGES = (
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What is 12 plus 30? Give only the sum.", "12 plus 30 is 42."),
    ("Say hello to me in one short sentence.", "Hello, it is nice to meet you!"),
    ("Which colour do you get by mixing blue and yellow?", "Mixing blue and yellow gives green."),
    ("How many days are there in a week?", "There are seven days in a week."),
    ("Is ice hot or cold? Answer briefly.", "Ice is cold, because it is frozen water."),
    ("Translate 'thank you' into German.", "In German, 'thank you' is 'danke'."),
    ("Name one animal that can fly.", "One animal that can fly is the eagle."),
)
# For the template and the tokenizer: several turns, other scripts, digits and odd spaces.
AWKWARD = (
    [("system", "Be brief."), ("user", "Pump 7 ran for 1234567 s.\n\n  It's DOWN\t(why?)")],
    [("user", "Grüße, 你好, привет 🙂"), ("assistant", "Hi."), ("user", "x = [a[i]**2]  # ok")],
)


def chat_of(turns: list[tuple[str, str]], so_far: str = "") -> ChatRequest:
    messages = tuple(Message(role, text) for role, text in turns)  # type: ignore[arg-type]
    return ChatRequest(messages=messages, answer_so_far=so_far, chat_template_kwargs=STEADY)


def questions() -> list[ChatRequest]:
    return [chat_of([("user", question)]) for question, _ in EXCHANGES]


def known_chats() -> list[ChatRequest]:
    """Each exchange three times: before its answer, before its last word, and where it ends."""
    return [
        chat_of([("user", question)], so_far)
        for question, answer in EXCHANGES
        for so_far in ("", answer.rpartition(" ")[0], answer)
    ]


def plain_text() -> str:
    return "\n".join(map("\n".join, EXCHANGES))
