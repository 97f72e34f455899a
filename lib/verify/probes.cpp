#include "lib/verify/probes.h"

#include <nlohmann/json.hpp>

namespace lfm {

// All text here is model-written for this project.
std::string_view built_in_text() {
  return R"text(The ferry left the harbour a little after six, when the sky was still grey and the gulls had not yet begun to follow the boats. Marta stood at the rail with her hands in her pockets and watched the town grow smaller. She had lived there for eleven years, and she had thought that leaving would feel like something. It felt like any other morning. An old man beside her unwrapped a sandwich, looked at it for a while, and offered her half.

"Are you going far?" he asked.

"Only to the other side," she said. "My brother has a farm there, and he has broken his leg."

A river carries more than water. In spring, when the snow melts, it picks up sand and clay from the hills and moves them toward the sea. Where the current slows, the heaviest grains settle first, and over thousands of years they build a flat plain with deep, fertile soil. This is why so many early cities stood beside rivers, and also why they were so often flooded. Engineers have tried walls, dams and canals, but a river that cannot spread in one place will usually rise in another.

To make a simple loaf, mix 500 grams of flour with 350 grams of water, 10 grams of salt and a teaspoon of yeast. Cover the bowl and leave it overnight. In the morning, fold the dough, let it rest for an hour, and bake it at 230 degrees for about 40 minutes. The bread is done when it sounds hollow.

def merge_intervals(intervals):
    """Return the sorted intervals, with overlapping ones joined."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged

int find(const std::vector<int>& values, int target) {
  int low = 0, high = values.size();
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (values[middle] < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

SELECT name, COUNT(*) AS orders FROM customers JOIN sales ON sales.customer_id = customers.id GROUP BY name ORDER BY orders DESC LIMIT 10;

{"city": "Lisbon", "days": [{"date": "2024-03-01", "high": 17, "rain": false}, {"date": "2024-03-02", "high": 15, "rain": true}]}

A train travels 180 km in 2 hours, so its average speed is 180 / 2 = 90 km per hour. At that speed, a journey of 315 km takes 315 / 90 = 3.5 hours. If x + 7 = 19, then x = 12, and the square of x is 144.

Le marché ouvre tous les samedis sur la place de l'église. On y trouve des légumes, du fromage et du pain, et les habitants du village s'y retrouvent pour parler du temps qu'il fait.

Am Abend wurde es kalt, und wir gingen zurück ins Haus. Mein Vater machte Feuer, während die Kinder am Tisch saßen und auf die Suppe warteten.

La biblioteca cierra a las ocho, pero los estudiantes pueden devolver los libros a cualquier hora. Durante el verano solo abre por la mañana.

Зимой дни становятся короче, и люди больше времени проводят дома. Вечером мы пьём чай и читаем книги.

今天天气很好，我们打算去公园散步。如果下午下雨，就回家一起做饭。

駅の近くに小さな本屋があります。週末には、よくそこで本を買います。

오늘은 친구와 함께 도서관에서 공부를 했습니다.

تشرق الشمس في الصباح، ويذهب الأطفال إلى المدرسة.

The committee met on Tuesday to discuss the new bridge. Several members argued that the cost had been underestimated, and that the old bridge could be repaired for a third of the price. Others replied that repairs would close the only road into town for most of a year. After three hours, they agreed to ask for a second opinion and to meet again in May.

By the time the ferry reached the other side, the sun was up. Marta thanked the old man for the sandwich, picked up her bag, and started along the road to her brother's farm.
)text";
}

std::vector<ChatMessage> built_in_chat() {
  return {{"user", "Why does ice float on water?"},
          {"assistant",
           "Ice floats because it is less dense than liquid water. When water freezes, its molecules form an open "
           "lattice that takes up more space, so the same mass fills a larger volume."},
          {"user", "Give me three tips for sleeping better, as a list."},
          {"assistant",
           "1. Go to bed at the same time every night.\n2. Keep the room dark, quiet and cool.\n3. Avoid coffee in "
           "the afternoon."},
          {"user", "Thanks! How do I say \"good night\" in French? 🙂"},
          {"assistant", "In French, you say \"bonne nuit\"."}};
}

std::vector<std::string> tokenizer_probes() {
  return {"Hello",
          " Hello, world!",
          "I'm sure they'LL say it's John'S",
          "1 12 123 1234 1234567 3.14159 2024-03-01",
          "a  b   c\t\td \n\n\n e  ",
          "one\r\ntwo\r\n\r\nthree",
          "x+=f(y);//...!?\n\n#include <a_b>",
          "naïve café, cafe\u0301, A\u030a",
          "你好，世界。こんにちは 안녕하세요",
          "Привет, мир! مرحبا नमस्ते สวัสดี",
          "🙂 👩\u200d💻 🇫🇷",
          std::string(built_in_text())};
}

Json chat_probes() {
  Json probes = Json::parse(R"json({
    "one turn": {"messages": [{"role": "user", "content": "Hello!"}]},
    "a system prompt": {"messages": [{"role": "system", "content": "Be brief."},
                                     {"role": "user", "content": "  Café?\n你好 "}]},
    "several turns": {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."},
                                   {"role": "user", "content": "Bye"}]},
    "a finished chat": {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}],
                        "add_generation_prompt": false},
    "tools": {"messages": [{"role": "user", "content": "Is it raining in Oslo?"}]},
    "a tool call": {"messages": [
      {"role": "user", "content": "Is it raining in Oslo?"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]},
      {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "{\"rain\": true}"}]},
    "earlier thinking": {"messages": [
      {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "<think>\nAdd them.\n</think>\n\n4"},
      {"role": "user", "content": "Twice that?"},
      {"role": "assistant", "content": "8", "reasoning_content": "Double it.", "thinking": "Double it."},
      {"role": "user", "content": "And half?"}]},
    "thinking turned off": {"messages": [{"role": "user", "content": "Hello!"}], "variables": {"enable_thinking": false}}
  })json");
  probes["tools"]["tools"] = probes["a tool call"]["tools"] = Json::parse(R"json([
    {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": {
      "type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}}}
  ])json");
  return probes;
}

}  // namespace lfm
