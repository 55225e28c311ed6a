"""Seeded text that passes for prose, and good paragraphs in several scripts."""

import random

GOOD = {
    "Latin": "The ferry leaves at dawn, and the gulls follow it as far as the lighthouse. Nobody on board speaks until "
    "the kettle has boiled. By noon the island is in sight, with its one road and its forty sheep.",
    "Japanese": "朝早く港を出たフェリーは、灯台のあたりまでカモメに見送られる。"
    "お湯が沸くまで、船の上では誰も口をきかない。"
    "昼ごろには島が見えてきて、一本だけの道と四十頭の羊が迎えてくれる。",
    "Han": "渡轮在黎明时分离开港口，海鸥一直跟到灯塔附近。水烧开之前，船上没有人说话。"
    "到了中午，小岛出现在眼前，岛上只有一条路和四十只羊，还有一位看守灯塔多年的老人。",
    "Thai": "เรือข้ามฟากออกจากท่าตั้งแต่เช้ามืดและนกนางนวลบินตามไปจนถึงประภาคาร"
    "ไม่มีใครบนเรือพูดจนกว่าน้ำจะเดือดพอถึงเที่ยงก็มองเห็นเกาะที่มีถนนเพียงสายเดียว",
    "Devanagari": "नाव भोर में घाट से चलती है और पक्षी दूर तक उसके पीछे उड़ते हैं। दोपहर तक टापू दिखाई देने लगता है, जहाँ एक ही सड़क है।",
}


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(count))


def hanzi(seed, count):
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x5600), k=count)))


def book(seed, paragraphs):
    """Each paragraph is three lines of about 70 bytes."""
    return "\n\n".join("\n".join(words(f"{seed} {i} {j}", 13) for j in range(3)) for i in range(paragraphs))
