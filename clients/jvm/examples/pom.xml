<?xml version="1.0" encoding="UTF-8"?>
<!-- Not a module: like your project, it uses the jars that "mvn install" left in the repository. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>dev.podherd</groupId>
    <artifactId>podherd-parent</artifactId>
    <version>0.3.0</version>
    <relativePath/>
  </parent>

  <artifactId>podherd-examples</artifactId>

  <properties>
    <maven.compiler.release>17</maven.compiler.release>
    <scala.version>2.13.16</scala.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>0.3.0</version>
    </dependency>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-scala_2.13</artifactId>
      <version>0.3.0</version>
    </dependency>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>0.3.0</version>
      <type>test-jar</type>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <groupId>net.alchim31.maven</groupId>
        <artifactId>scala-maven-plugin</artifactId>
        <configuration>
          <sendJavaToScalac>false</sendJavaToScalac>
        </configuration>
      </plugin>
      <!-- So that java -cp 'target/lib/*' runs them. -->
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <configuration>
          <outputDirectory>${project.build.directory}/lib</outputDirectory>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <executions>
          <execution>
            <phase>package</phase>
            <goals>
              <goal>copy-dependencies</goal>
            </goals>
            <configuration>
              <includeScope>runtime</includeScope>
              <outputDirectory>${project.build.directory}/lib</outputDirectory>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
