"""First words for the user turns that the model writes. Left alone, it asks the same few things again and again."""

import random
from typing import Any

_SUBJECTS = """
    astronomy, banking, birds, chemistry, childhood, cities, climate, computers, cooking, democracy, dreams, education,
    electricity, energy, ethics, evolution, farming, films, football, forests, friendship, gardening, genetics, geology,
    health, history, housing, inflation, insurance, language, law, literature, machine learning, marketing, medicine,
    memory, music, mythology, networks, nutrition, oceans, painting, parenting, philosophy, photography, physics,
    privacy, psychology, railways, religion, remote work, robots, security, sleep, small businesses, space, statistics,
    taxes, trade, travel, video games, war, weather"""
_LANGUAGES = "Python, Python, Python, Python, JavaScript, TypeScript, Java, C, C++, Rust, Go, SQL, Bash, HTML"

# Each kind's share of the prompts, and its openings.
_KINDS = (
    (
        22,
        """What is|What are the|Why do|Why is|How does|How can I|How would you|Explain|Explain how|Describe|Compare|
        What is the difference between|Discuss the|List five|Give me advice on|I am studying {subject}.|
        I have a question about {subject}.|In {subject}, what|On the subject of {subject}: why|
        I work in {subject}. How|Tell me about the role of {subject} in|What are the pros and cons of""",
    ),
    (
        20,
        """Write a|Write a short story about|Write a story that involves {subject} and|Write a poem about|
        Write an email to|Write a letter|Write an essay on {subject} and|Write an article about {subject} that|
        Create a plan for|Suggest ideas for|Help me write|Draft a|Rewrite this sentence: "|Outline a|
        You are a|Act as a|Imagine that you|You are an expert in {subject}.|Design a|I need a""",
    ),
    (
        18,
        """Write a {language} function that|Write a {language} program to|In {language}, how do I|Implement a|
        Implement, in {language}, a|Fix the bug in this {language} code:\n```|What does this {language} code do?\n```|
        Given an array|Given a string|Write unit tests for|Using {language}, create|Write a function to""",
    ),
    (
        16,
        """Solve|Solve the equation|Calculate the|Find the|Find all|Prove that|What is the probability that|
        A shop sells|A train|A rectangle|Let f(x) =|If|How many|There are {number}|A farmer has {number}|
        A company has {number}|Think step by step.|Here is a puzzle:|Simplify|Suppose that|Three friends""",
    ),
    (
        10,
        """Summarize this text: "|Summarize the following passage on {subject}:\n\n|Classify the following|
        Extract the names and dates from this text: "|Convert this to JSON:|Make a table of|Answer in JSON.|
        Read this review and|Here is a report on {subject}:|Correct the grammar: "|Which of the following|
        Return a JSON object with""",
    ),
    (
        7,
        """Explique|Quelle est|Écris un|¿Cómo|¿Qué es|Escribe un|Wie kann ich|Erkläre|Schreibe eine|Come si|Scrivi|
        O que é|Escreva um|Hoe kan ik|Jak|请解释|请写一|如何|日本の|なぜ|어떻게|ما هو|Translate into French: "|
        Translate into Spanish: "|Translate into German: \"""",
    ),
    (5, ""),
)
_TOOL_SHARE = 0.02
_TOOLS = (  # name, arguments, an opening that calls for it
    ("get_weather", "city unit", "What is the weather in"),
    ("search_web", "query", "Search the web for"),
    ("send_email", "to subject body", "Send an email to"),
    ("create_event", "title date time", "Schedule a"),
    ("get_stock_price", "ticker", "What is the stock price of"),
    ("convert_currency", "amount source target", "Convert $"),
    ("book_flight", "origin destination date", "Book a flight from"),
    ("read_file", "path", "Show me the file"),
)


def draw_opening() -> tuple[str, list[dict[str, Any]] | None]:
    """The first words of a user turn, and the tools to offer with it."""
    if random.random() < _TOOL_SHARE:
        name, arguments, opening = random.choice(_TOOLS)
        properties = {argument: {"type": "string"} for argument in arguments.split()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": name.replace("_", " ").capitalize(), "parameters": parameters}
        return opening, [{"type": "function", "function": function}]
    [(_, openings)] = random.choices(_KINDS, [share for share, _ in _KINDS])
    blanks = {"subject": _pick(_SUBJECTS, ","), "language": _pick(_LANGUAGES, ","), "number": random.randint(3, 120)}
    return _pick(openings, "|").format(**blanks), None


def _pick(choices: str, separator: str) -> str:
    return random.choice(choices.split(separator)).strip()
