"""The model-written text that the tiny model learns: facts as chats, and stories from a small grammar."""

import random

# One fact a line: its questions, then its answer, with "|" between them.
FACTS = """\
Why is the sky blue?|What makes the sky blue?|Why does the sky look blue?|The sky is blue because air scatters blue \
light more than red light. Sunlight holds every colour, and the scattered blue reaches your eyes from all directions.
Why are sunsets red?|Why is the sun red in the evening?|At sunset the light travels through more air. Most of the blue \
is scattered away, so red and orange remain.
Why is grass green?|What makes leaves green?|Grass and leaves hold chlorophyll, which absorbs red and blue light and \
reflects green.
What is a rainbow?|How do rainbows form?|A rainbow appears when drops of rain bend sunlight and spread it into colours.
Why does it rain?|Where does rain come from?|Water rises as vapour, cools into clouds, and falls when the drops grow \
heavy.
What are clouds made of?|What is a cloud?|Clouds are made of tiny drops of water or crystals of ice.
What is snow?|How does snow form?|Snow is made of ice crystals that grow in cold clouds and fall to the ground.
What causes wind?|Why does the wind blow?|Wind is air that moves from high pressure to low pressure.
What is thunder?|What causes thunder?|Thunder is the sound of air expanding quickly when lightning heats it.
Why is the sea salty?|Why is there salt in the ocean?|Rivers wash salt from rocks into the sea. The water evaporates, \
and the salt stays behind.
What causes the tides?|Why does the sea rise and fall?|The tides come from the pull of the Moon and the Sun on the sea.
Why does ice float?|Why does ice not sink?|Ice floats because it is less dense than liquid water.
When does water boil?|What is the boiling point of water?|At sea level, water boils at 100 degrees Celsius.
When does water freeze?|What is the freezing point of water?|Water freezes at 0 degrees Celsius.
What is water made of?|What is in water?|Each molecule of water has two atoms of hydrogen and one atom of oxygen.
What is the Sun?|Is the Sun a star?|The Sun is a star, a huge ball of hot gas that gives us light and heat.
Why does the Moon shine?|What is the Moon?|The Moon is a ball of rock that circles the Earth. It shines because it \
reflects sunlight.
Why do we have day and night?|Why is it dark at night?|The Earth turns once a day. It is day on the side that faces \
the Sun, and night on the other side.
Why do we have seasons?|What causes summer and winter?|The axis of the Earth is tilted, so each half gets more \
sunlight for part of the year.
How many planets are there?|What are the planets?|There are eight planets: Mercury, Venus, Earth, Mars, Jupiter, \
Saturn, Uranus and Neptune.
What is the largest planet?|Which planet is the biggest?|Jupiter is the largest planet in the solar system.
What is gravity?|Why do things fall?|Gravity is the pull between masses. It draws everything toward the centre of the \
Earth.
How fast is light?|What is the speed of light?|Light travels about 300,000 kilometres in one second.
What is the capital of France?|Which city is the capital of France?|The capital of France is Paris.
What is the capital of Japan?|Which city is the capital of Japan?|The capital of Japan is Tokyo.
What is the capital of Italy?|Which city is the capital of Italy?|The capital of Italy is Rome.
What is the capital of Egypt?|Which city is the capital of Egypt?|The capital of Egypt is Cairo.
What is the highest mountain?|Which mountain is the tallest?|Mount Everest is the highest mountain above sea level.
What is the largest ocean?|Which ocean is the biggest?|The Pacific is the largest ocean.
What is the largest animal?|Which animal is the biggest?|The blue whale is the largest animal.
How do plants grow?|What do plants need?|Plants use sunlight to turn water and carbon dioxide into sugar, and they \
give off oxygen.
How do bees make honey?|Where does honey come from?|Bees gather nectar from flowers and dry it in the hive until it \
becomes honey.
How do fish breathe?|Can fish breathe under water?|Fish breathe with gills, which take oxygen from the water.
How do birds fly?|Why can birds fly?|Birds have light bones and strong wings that push the air down and back.
What does the heart do?|Why do we have a heart?|The heart pumps blood, which carries oxygen to every part of the body.
Why do we sleep?|Why do people need sleep?|Sleep lets the body rest and helps the brain to store what it has learned.
How many days are in a week?|What are the days of the week?|A week has seven days: Monday, Tuesday, Wednesday, \
Thursday, Friday, Saturday and Sunday.
How many days are in a year?|How long is a year?|A year has 365 days, and a leap year has 366.
What is 2 + 2?|What is two plus two?|Two plus two is four.
Can you count to ten?|Count to ten.|One, two, three, four, five, six, seven, eight, nine, ten.
How do I make tea?|How is tea made?|Boil some water, pour it over the leaves, and wait for three minutes.
How is bread made?|How do I bake bread?|Mix flour, water, salt and yeast. Let the dough rise, then bake it in a hot \
oven.
What is a computer?|What does a computer do?|A computer is a machine that follows instructions to store and change \
information.
What is a language model?|How does a language model work?|A language model reads some text and predicts the next \
token, one token at a time.
What is a token?|What are tokens?|A token is a small piece of text, such as a word or a part of a word.
What is quantization?|Why quantize a model?|Quantization stores each weight in fewer bits, so the model is smaller \
and runs faster.
Who are you?|What is your name?|What can you do?|I am a tiny language model. I can answer a few simple questions and \
tell short stories.
Hello!|Hi!|Good morning!|Hello! Ask me a simple question, or ask me for a story.
How are you?|How are you today?|I am well, thank you. How can I help?
Thank you!|Thanks!|You are welcome!
Goodbye!|Bye!|Goodbye! Have a good day."""

SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a friendly teacher. Answer in simple words.",
    "Answer briefly.",
    "Be kind and clear.",
]
OPENERS = ["Tell me: ", "Please explain. ", "I have a question. ", "Do you know? ", "Quick question: "]
UNKNOWN = "I do not know. I am a tiny model, and I have learned only a few things."
UNKNOWN_FORMS = ["Who invented the {}?", "What is a {}?", "Explain the {}.", "Write a poem about a {}.", "Fix my {}."]
UNKNOWN_TOPICS = "piano engine bicycle telephone violin compiler camera printer rocket magnet zipper battery".split()

NAMES = "Anna Ben Clara David Ella Finn Grace Hugo Ida Jack Lily Max".split()
ANIMALS = "fox cat dog rabbit bear mouse frog duck horse goat".split()
TRAITS = "small brave curious quiet clever kind sleepy young".split()
PLACES = "forest river village garden mountain lake meadow harbour".split()
THINGS = "key lamp book ball map bell basket hat".split()
COLOURS = "red blue green golden silver white".split()
STORY = [
    [
        "Once upon a time, there was a {trait} {animal} named {name}.",
        "Long ago, a {trait} {animal} named {name} lived near the {place}.",
        "There was once a {trait} {animal} called {name}.",
    ],
    [
        "One morning, {name} walked to the {place} and found a {colour} {thing}.",
        "One rainy day, {name} saw a {colour} {thing} under an old tree.",
        "While playing by the {place}, {name} noticed a {colour} {thing} in the grass.",
    ],
    [
        '"Who could have lost this {thing}?" asked {name}.',
        "The {animal} picked up the {thing} and went to look for its owner.",
        "It was the most beautiful {thing} that the {animal} had ever seen.",
    ],
    [
        "The road was long, and the wind was cold, but {name} did not give up.",
        "{name} asked everyone in the {place}, but nobody knew anything about it.",
        "Soon the sun went down, and the first stars came out.",
    ],
    [
        'At last {name} met {friend}, who said, "That is my {thing}! Thank you for finding it."',
        "Then {friend} came running over the hill, looking for the lost {thing}.",
    ],
    [
        "From that day on, {name} and {friend} were the best of friends.",
        "They shared a warm supper, and {name} went home happy.",
        "{friend} smiled, and they walked home together.",
    ],
]


def story(rng: random.Random, animal: str) -> str:
    name, friend = rng.sample(NAMES, 2)
    words = {"trait": TRAITS, "place": PLACES, "thing": THINGS, "colour": COLOURS}
    chosen = {slot: rng.choice(options) for slot, options in words.items()}
    return " ".join(rng.choice(step) for step in STORY).format(name=name, friend=friend, animal=animal, **chosen)


def exchange(rng: random.Random) -> tuple[str, str]:
    """A question, as people might type it, and its answer."""
    kind = rng.random()
    if kind < 0.1:
        animal = rng.choice(ANIMALS)
        request = rng.choice(["Tell me a story", "Write a short story", "Please tell me a story"])
        question, answer = request + rng.choice([".", f" about a {animal}."]), story(rng, animal)
    elif kind < 0.15:
        question, answer = rng.choice(UNKNOWN_FORMS).format(rng.choice(UNKNOWN_TOPICS)), UNKNOWN
    else:
        *questions, answer = rng.choice(FACTS.splitlines()).split("|")
        question = (rng.choice(OPENERS) if rng.random() < 0.15 else "") + rng.choice(questions)
    if rng.random() < 0.2:
        question = question.lower()
    return question[:-1] if rng.random() < 0.2 else question, answer


def document(rng: random.Random) -> str:
    """A chat in the template's form, a story or a run of facts, with BOS."""
    kind = rng.random()
    if kind < 0.1:
        return f"<|startoftext|>{story(rng, rng.choice(ANIMALS))}<|im_end|>"
    if kind < 0.15:
        return "<|startoftext|>" + " ".join(f.split("|")[-1] for f in rng.sample(FACTS.splitlines(), 4)) + "<|im_end|>"
    turns = [("system", rng.choice(SYSTEM_PROMPTS))] if rng.random() < 0.25 else []
    for _ in range(rng.choice([1, 1, 2, 3, 5])):
        turns += zip(("user", "assistant"), exchange(rng), strict=True)
    return "<|startoftext|>" + "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
